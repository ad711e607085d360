"""A buffer behind a limiter. It knows nothing of the network."""
