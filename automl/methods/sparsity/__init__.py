"""Weight sparsity: masks, one-shot pruning, and the trainings that learn a mask."""
