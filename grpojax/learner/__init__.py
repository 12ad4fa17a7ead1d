"""From scored groups to new weights: packing, log-probabilities, the loss and the optimizer."""
