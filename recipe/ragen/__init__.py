"""RAGEN: StarPO on Bandit, Sokoban, FrozenLake and WebShop."""
