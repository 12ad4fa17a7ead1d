"""Reward functions: the built-in ones, and calling users' own as TRL or verl would.

A `Reward` knows how one function wants to be called. The `RewardRunner` decides where each runs, in
this process or in a pool, and keeps its deadline. A function that fails stops the run: a failure
never becomes a score. The `Judge` asks a model behind a URL, and `code/` runs tests in the sandbox.
Reward models run in `rollout`.
"""
