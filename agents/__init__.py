"""Agents that propose actions: DDPG as an RLlib algorithm, and random search."""
