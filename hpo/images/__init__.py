"""Pictures, and the ids that stand for their tokens. Nothing here imports torch."""
