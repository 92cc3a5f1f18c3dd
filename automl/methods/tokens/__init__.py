"""Token merging: each block of a transformer encoder keeps a share of the tokens."""
