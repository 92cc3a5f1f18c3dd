"""What every method shares: slots, policies, their cost, and building a candidate."""
