"""DAPO: GRPO with a higher upper clip, a filter for groups that teach nothing, and a penalty for length."""
