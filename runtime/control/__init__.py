"""What a trainer does to a running engine: pausing it, putting it to sleep and replacing its weights."""
