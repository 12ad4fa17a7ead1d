"""A counter in shared memory, by which the trainer tells a slow engine from a hung one.

Messages would fill the socket while the trainer is busy with a step, and stall the engine.
"""

import numpy as np

from grpojax.worker import segment

LAYOUT: segment.Layout = {"count": ("float32", (1,))}
_counter = {"count": np.zeros(1, np.uint32)}


def attach(path: str) -> None:
    """Count in the trainer's segment from now on."""
    _counter.update(segment.views(segment.attach(path)))


def note() -> None:
    """Show that the engine has got further."""
    _counter["count"] += 1
