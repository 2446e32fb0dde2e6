"""One class for each role that runs a model, the engines that generate, and the reward managers."""
