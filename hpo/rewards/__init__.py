"""Reward functions: the default ones, and running any of them within a time limit. Nothing here imports torch."""
