"""What lies between two dense stages: attention or a delta net, with what each keeps of earlier tokens."""
