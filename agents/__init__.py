"""Agents that propose actions: DDPG as an RLlib algorithm, and the baselines it must beat."""
