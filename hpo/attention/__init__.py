"""Rows packed as a prefix tree, in which a shared run of tokens is computed once, and attention over that tree."""
