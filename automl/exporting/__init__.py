"""The files that a user takes away, and reading them back."""
