"""Readers for each form that data comes in."""
