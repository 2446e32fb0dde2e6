"""Agent loops that are written for verl. Their import path is hpo.experimental.agent_loop."""

from hpo.agents.verl.agent_loop import AgentLoopBase, AgentLoopMetrics, AgentLoopOutput, register

__all__ = ["AgentLoopBase", "AgentLoopMetrics", "AgentLoopOutput", "register"]
