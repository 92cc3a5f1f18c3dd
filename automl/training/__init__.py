"""The one trainer, and the batches that it is fed."""
