"""The maths agent, at the path that OpenRLHF's script names."""

from recipe.openrlhf.math_agent import AgentExecutor

__all__ = ["AgentExecutor"]
