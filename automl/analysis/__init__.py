"""What a model is made of, and what its layers see on the calibration samples."""
