"""DDPG on RLlib's new API stack, for short episodes that are judged as a whole."""
