"""A run's result for people, in the terminal and as one HTML file."""
