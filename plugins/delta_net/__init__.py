"""The gated delta net: a layer that keeps a state of fixed size in place of keys and values."""
