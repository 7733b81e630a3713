"""logitrt beside its peers. Run through `scripts/benchmark`."""
