"""Simulated users, for the tool agent."""
