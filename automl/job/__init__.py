"""The job: its settings, and reading them from a file."""
