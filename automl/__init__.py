"""Automatic compression of PyTorch models."""
