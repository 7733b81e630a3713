"""What the scheduler adds for recurrent layers, and for sliding-window layers with a pool of their own."""
