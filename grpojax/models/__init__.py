"""The decoder, and all that ties it to Hugging Face's models.

A family (`families/`) reads a `config.json` into a `Spec`: the sizes, and the blocks (`blocks/`)
that each layer is made of. An `Architecture` adds a run's choices, such as adapters, and lists
every tensor with its axes, its role and its names on disk. Loading, sharding, publishing and export
all follow that one list. `ops/` has the arithmetic.
"""
