"""A few small networks in plain torch, and the demo's files."""
