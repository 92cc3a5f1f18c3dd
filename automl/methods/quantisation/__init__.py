"""Quantisation: `bits` on even grids and `codebook` on learned values, which share most parts."""
