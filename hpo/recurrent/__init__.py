"""The convolutions and recurrences of hybrid models, over packed rows."""
