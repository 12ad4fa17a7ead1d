"""One start of a run: starting, resuming, the loop, and stopping.

Read `loop` first. `start` goes from a config to that loop, and sees that the run is saved however
it ends. `resuming` chooses the checkpoint to go on from, `identity` describes a start, and
`differences` tells whether it continues the same run. `evaluation` and `weights` use a stored run's
weights. `own_loop` has `grpojax.Trainer`, which puts a user's loop in the place of ours.
"""
