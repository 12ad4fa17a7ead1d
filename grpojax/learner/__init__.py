"""From training samples to new weights: packing, log-probabilities, the loss and the optimizer.

The learner sees only `TrainingSample`s and a few plain settings. It knows nothing of rewards, of
how samples were grouped, or of which algorithm made them. It also runs the passes without a
gradient that an algorithm asks for: under the current policy, the reference or a teacher.
"""
