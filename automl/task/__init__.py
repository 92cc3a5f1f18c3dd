"""The task: a model, its data, and how its outputs are scored."""
