"""`grpojax.Trainer`: a user's loop in the place of `loop.py`, on the same start and parts."""
