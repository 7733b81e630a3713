"""The GPU executor, whatever runs its dense stages."""
