"""The other process: an engine or a reward function, behind a guard that dies with the trainer.

To serve vLLM it needs only NumPy and this folder, so that it runs in a bare vLLM environment. It
builds the object that the trainer names, and then answers calls to it over a socket pair.
"""

import os

# A worker finds this package through a link in a temporary folder. vLLM keys its compile cache by
# the paths of a model's source files, so those must be the real ones.
__path__ = [os.path.realpath(os.path.dirname(__file__))]
