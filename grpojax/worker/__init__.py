"""The rollout process. It needs only NumPy and its engine, so a bare vLLM environment runs it."""

import os

# A worker finds this package through a link in a temporary folder. vLLM keys its compile cache by
# the paths of a model's source files, so those must be the real ones.
__path__ = [os.path.realpath(os.path.dirname(__file__))]
