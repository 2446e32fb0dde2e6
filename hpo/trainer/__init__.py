"""The controller: one loop that collects episodes and trains on them."""
