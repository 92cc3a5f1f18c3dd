"""Sending a job to a Ray cluster, running it there, and bringing back what it made."""
