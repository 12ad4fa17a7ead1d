"""Kernels for Hopper GPUs, in Pallas' Mosaic GPU. They take bfloat16, and sum in float32.

Each thread block owns its part of a result, so there are no atomics, and a run repeats bit for
bit. Products read both sides from shared memory, which is the form that JAX can also interpret on
a CPU. The modules need JAX 0.11, and are imported only by a run that uses them.
"""
