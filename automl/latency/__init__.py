"""Latency as a cost: measuring a table of it, and predicting any policy's from that."""
