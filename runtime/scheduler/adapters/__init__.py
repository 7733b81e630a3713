"""What adapters change in scheduling."""
