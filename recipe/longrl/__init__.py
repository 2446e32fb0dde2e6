"""LongRL: long-document questions, rewarded for the answer and for citing the right evidence."""
