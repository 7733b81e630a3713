"""Where the rows of our weights lie in a checkpoint, and the few tensors that must be rearranged."""
