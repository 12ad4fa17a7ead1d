"""Using a stored run's weights: evaluating them, and exporting them.

Both rebuild the initial model and lay a checkpoint's trained tensors over it, so a checkpoint of
adapters needs no copy of the base.
"""
