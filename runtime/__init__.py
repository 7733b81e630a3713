"""In-flight batching: the scheduler, its prefix cache, the step loop and the back ends."""
