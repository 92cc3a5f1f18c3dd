"""The stored formats. Nothing here needs torch, so reading a run is quick."""
