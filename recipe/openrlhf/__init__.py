"""OpenRLHF's flags, agent files and remote rewards."""
