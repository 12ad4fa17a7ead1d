"""Finding the token at which a stop string is complete, however the model has split it up."""

from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer

from grpojax import token_sets
from grpojax.types import Completion


class StopStrings:
    """Some strings under a model's tokenizer. Special tokens count as their text."""

    def __init__(self, strings: Sequence[str], tokenizer: Tokenizer) -> None:
        self._strings, self._tokenizer = strings, tokenizer
        # A token holds a byte at least, and the first few of a window may be parts of a character.
        self._reach = max(len(string.encode()) for string in strings) + 4

    def end(self, ids: np.ndarray, checked: int = 0) -> int | None:
        """Count the tokens up to the first stop string's end, if past the `checked` ones."""
        first = max(checked - self._reach, 0)
        window = ids[first:].tolist()
        if not self._stops(window):
            return None
        return first + next(n for n in range(1, len(window) + 1) if self._stops(window[:n]))

    def cut(self, before: np.ndarray, more: Completion) -> Completion:
        """End a slice at a string that began in the slices `before`, which no engine can see."""
        if not (end := self.end(np.concatenate([before, more.ids]), len(before))):
            return more
        kept, routes = end - len(before), more.routes
        if routes is not None:
            routes = routes[: len(routes) - len(more.ids) + kept]
        ids, logprobs = more.ids[:kept], more.logprobs[:kept]
        sets = token_sets.part(more.sets, 0, kept)
        return Completion(ids, logprobs, "stop", more.version, more.epoch, routes, sets)

    def _stops(self, ids: list[int]) -> bool:
        text = self._tokenizer.decode(ids, skip_special_tokens=False)
        return any(string in text for string in self._strings)
