"""The policies of other tools: PocketFlow, AMC, HAQ and TensorFlow's pruning library."""
