"""The trainer's side of generation: the engine interface, the JAX engine and the workers."""
