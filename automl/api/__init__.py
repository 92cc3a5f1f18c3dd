"""The functions that `automl` exports, and what they return."""
