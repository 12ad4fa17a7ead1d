"""The blocks that a layer is made of.

A block declares its parts, which are norms and linear maps under their Hugging Face names, and says
how to apply them. It holds no weight. Whatever the parts need is done once for all blocks:
sharding, adapters, 4-bit weights, loading and export.
"""
