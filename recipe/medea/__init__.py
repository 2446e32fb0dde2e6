"""MEDEA: predicting an audience's reaction, rewarded for the label and for imagining realistic comments."""
