"""What bounds the work and the memory of all requests together."""
