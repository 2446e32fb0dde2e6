"""The maths of policy optimisation, on padded tensors. `hpo.trainer.ppo.core_algos` is its public path."""
