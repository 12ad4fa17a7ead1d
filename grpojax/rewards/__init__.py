"""Calling users' reward functions, and the built-in ones."""
