"""A data set's prompts, held compactly."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from grpojax.types import Prompt, Row


class Prompts(Sequence[Prompt]):
    """Rows with their token ids. A prompt's text is rendered again when it is drawn.

    `blocks` holds the ids of consecutive rows end to end, each with the rows' lengths. A million
    small arrays and rendered texts would double what the rows take.
    """

    def __init__(
        self,
        rows: Sequence[Row],
        blocks: Sequence[tuple[np.ndarray, Sequence[int]]],
        prompt: Callable[[Row, np.ndarray, int], Prompt],
    ) -> None:
        self.rows, self._prompt, self._blocks = rows, prompt, [ids for ids, _ in blocks]
        self.lengths = np.array([length for _, lengths in blocks for length in lengths], np.int64)
        self._starts = np.cumsum(self.lengths) - self.lengths
        self._block_starts = np.cumsum([0, *map(len, self._blocks)])

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[one] for one in range(len(self))[index]]
        return self._prompt(self.rows[index], self._ids(index), int(index))

    def all_ids(self) -> Iterator[np.ndarray]:
        """Yield each row's token ids, without rendering its text."""
        return map(self._ids, range(len(self)))

    def largest_id(self) -> int:
        """Give the highest token id of all, or 0."""
        return max((int(block.max(initial=0)) for block in self._blocks), default=0)

    def _ids(self, index: int) -> np.ndarray:
        block = self._block_starts.searchsorted(self._starts[index], "right") - 1
        start = self._starts[index] - self._block_starts[block]
        return self._blocks[block][start : start + self.lengths[index]]
