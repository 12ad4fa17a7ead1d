"""A user's calls of `sample`, which wait until an answer is needed and then make one round."""

import asyncio
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from grpojax.errors import Refusal
from grpojax.model_input import ModelInput
from grpojax.planning.plan import Plan
from grpojax.records.files import sha256
from grpojax.rollout.sampler import Key, Sampler
from grpojax.training.own_loop import tokens
from grpojax.types import Completion


class Logprobs(list[float]):
    """A list that also brings a `Datum` what else the engine said: its experts and its sets.

    `origin` has the run, the prompt and the ids, for which alone that holds.
    """

    def __init__(self, completion: Completion, plan: Plan, prompt: ModelInput) -> None:
        super().__init__(completion.logprobs.tolist())
        self.completion = completion
        self.origin = plan.config.run.dir, prompt.key, completion.ids.tobytes()


@dataclass(frozen=True)
class Sampled:
    """A completion. `finish_reason` is `stop`, and `ids` ends with what stopped it, or `length`."""

    prompt_ids: list[int]
    ids: list[int]
    logprobs: list[float]
    text: str
    finish_reason: str


class Asked:
    """What `sample` gives: call `result`, or await it."""

    def __init__(self, requests: "Requests") -> None:
        self._requests, self.answer = requests, list[Sampled]()

    def result(self) -> list[Sampled]:
        """Give the completions. If they are not there yet, sample all that has been asked for."""
        if not self.answer:
            self._requests.flush()
        return self.answer

    def __await__(self) -> Generator[Any, None, list[Sampled]]:
        """Let the other tasks run first, for as long as they add requests to the batch."""
        before = None
        while not self.answer and before != len(self._requests.waiting):
            before = len(self._requests.waiting)
            yield from asyncio.sleep(0).__await__()
        return self.result()


class _Waiting(NamedTuple):
    asked: Asked
    prompt: ModelInput
    parts: list[Future[list[Completion]]]
    summary: tuple[Any, ...]


class Requests:
    """A step's requests. `flush` has the sampler finish a round, and then calls `hand_out`."""

    def __init__(self, plan: Plan, flush: Callable[[], None]) -> None:
        self._plan, self.flush = plan, flush
        self.waiting: list[_Waiting] = []
        self.tokens = 0
        self._unseeded: Counter[bytes] = Counter()

    def add(
        self,
        sampler: Sampler,
        step: int,
        prompt: Any,
        n: int,
        max_tokens: int | None,
        seed: int | None,
        stop: Sequence[str],
    ) -> Asked:
        """Check a request, and give it to the sampler in parts that the engine has room for."""
        rollout, stop = self._plan.config.rollout, [stop] if isinstance(stop, str) else stop
        start = ModelInput(tokens.prompt_ids(self._plan, prompt, "prompt"))
        most = rollout.max_new_tokens if max_tokens is None else _whole(max_tokens, "max_tokens", 1)
        if most > rollout.max_new_tokens:
            raise Refusal(f"max_tokens is past rollout.max_new_tokens ({rollout.max_new_tokens}).")
        if not all(isinstance(text, str) and text for text in stop):
            raise Refusal(f"stop must be texts that are not empty, not {stop!r:.60}.")
        tokens.check_positions(self._plan, len(start) + most, "max_tokens")
        count, size = _whole(n, "n", 1), rollout.group_size
        if seed is None:
            self._unseeded[start.key] += 1
            draw, name = self._unseeded[start.key], f"{sha256(start.key)} in step {step}"
        else:
            draw, name = _whole(seed, "seed", 0), sha256(start.key)
        keys = [Key(draw, number, name=name) for number in range(count)]
        parts = [
            sampler.sample(start, keys[first : first + size], max_tokens=most, stop=stop)
            for first in range(0, count, size)
        ]
        self.waiting.append(_Waiting(asked := Asked(self), start, parts, (keys[-1], most, *stop)))
        return asked

    def hand_out(self) -> None:
        """Answer all that are waiting."""
        for asked, prompt, parts, _ in self.waiting:
            found = [one for part in parts for one in part.result()]
            texts = self._plan.tokenizer.decode([one.ids for one in found])
            self.tokens += sum(len(one.ids) for one in found)
            for one, text in zip(found, texts, strict=True):
                lists = prompt.ids.tolist(), one.ids.tolist(), Logprobs(one, self._plan, prompt)
                asked.answer.append(Sampled(*lists, text, one.finish_reason))
        self.waiting = []


def _whole(given: Any, name: str, least: int) -> int:
    if not isinstance(given, int | np.integer) or given < least:
        raise Refusal(f"{name} must be a whole number from {least} on, not {given!r:.60}.")
    return int(given)
