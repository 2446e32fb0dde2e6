"""Episodes whose replies are given by the data, for supervised fine-tuning."""
