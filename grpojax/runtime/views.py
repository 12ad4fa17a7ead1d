"""Sequences whose items are made when they are asked for."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


class View(Sequence[T]):
    """The items at some `places`. Two views with the same `key`, unless None, have equal items."""

    def __init__(self, item_at: Callable[[int], T], places: Any, key: str | None = None) -> None:
        self._item_at, self._places, self.key = item_at, places, key

    @staticmethod
    def of(items: Sequence[T]) -> "View[T]":
        """View all of a sequence."""
        return View(items.__getitem__, range(len(items)))

    def picked(self, places: np.ndarray) -> "View[T]":
        """Keep the items at these places of this view."""
        key = self.key and hashlib.sha256(self.key.encode() + places.tobytes()).hexdigest()
        return View(self.__getitem__, places, key)

    def changed(self, change: Callable[[T], T], name: str) -> "View[T]":
        """Pass each item through a function, which its `name` tells from all others."""
        return View(lambda n: change(self[n]), range(len(self)), self.key and self.key + name)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(map(self._item_at, map(int, self._places[index])))
        return self._item_at(int(self._places[index]))

    def __iter__(self) -> Iterator[T]:
        return map(self._item_at, map(int, self._places))


def joined(first: Sequence[T], second: Sequence[T]) -> View[T]:
    """View one sequence after the other."""
    count = len(first)
    return View(lambda n: first[n] if n < count else second[n - count], range(count + len(second)))
