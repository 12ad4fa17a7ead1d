"""Sending an episode's images to its replica once, and not again with every turn."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

_Fields = Mapping[str, Any]
"""Those of a `Request`."""


class KeptImages:
    """Remembers the images of each completion whose cache is kept, until that is released.

    Each end of the channel has one, and both see the same orders. If a first turn showed A and the
    second shows A and B, the second's A goes with no `load`, and the replica puts its own back.
    """

    def __init__(self) -> None:
        self._loads: dict[int, dict[str, Any]] = {}

    def sent(self, add: Sequence[_Fields], release: Iterable[int]) -> list[_Fields]:
        """Put into the requests the pixels that the replica lacks."""
        new = {
            one.digest: one.load
            for request, known in zip(add, self._known(add, release), strict=True)
            for one in request["media"]
            if one.digest not in known
        }
        with ThreadPoolExecutor() as threads:
            loaded = threads.map(lambda load: partial(np.asarray, load()), new.values())
            loads = dict(zip(new, loaded, strict=True))
        self._keep(add)
        return [_with_loads(request, lambda one: loads.get(one.digest)) for request in add]

    def received(self, add: Sequence[_Fields], release: Iterable[int]) -> list[_Fields]:
        """Give the requests back those that were left out."""
        known = ChainMap(*self._known(add, release))
        whole = [_with_loads(request, lambda one: one.load or known[one.digest]) for request in add]
        self._keep(whole)
        return whole

    def _known(self, add: Sequence[_Fields], release: Iterable[int]) -> list[dict[str, Any]]:
        for number in release:
            self._loads.pop(number, None)
        return [self._loads.pop(request["numbers"][0], {}) for request in add]

    def _keep(self, add: Sequence[_Fields]) -> None:
        for request in add:
            if request["keeps_cache"]:
                loads = {one.digest: one.load for one in request["media"]}
                self._loads |= dict.fromkeys(request["numbers"], loads)


def _with_loads(request: _Fields, load_of: Callable[[Any], Any]) -> _Fields:
    return {**request, "media": tuple(replace(x, load=load_of(x)) for x in request["media"])}
