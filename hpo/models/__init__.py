"""Running a transformers model on packed rows, each token once."""
