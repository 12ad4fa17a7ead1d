"""Which process gets which device, and what fits on it. It all runs before JAX starts."""
