"""Channel pruning: whole channels are removed, so the model is smaller and still dense."""
