"""The search as a gymnasium environment: observation, budget wall and rewards."""
