"""One reward function, and how it wants to be called: as TRL does, as verl does, or built in."""

import asyncio
import inspect
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace
from typing import Any

from grpojax.config.functions import describe, load_function
from grpojax.config.sections import RewardConfig
from grpojax.errors import Refusal
from grpojax.rewards.builtin import BUILT_IN
from grpojax.samples import Completion, Row

Item = tuple[Row, Completion]
_LOOP_LOCK = threading.Lock()
_VERL_KEYWORDS = {"data_source", "solution_str", "ground_truth", "extra_info"}
_TRL_KEYWORDS = {
    "prompts",
    "completions",
    "completion_ids",
    "trainer_state",
    "log_metric",
    "log_extra",
}


@dataclass
class RewardOutput:
    """What a function said of some completions: a score and extras for each, and batch metrics."""

    scores: list[float | None] = field(default_factory=list)
    extras: list[dict[str, Any]] = field(default_factory=list)
    metrics: list[tuple[str, float]] = field(default_factory=list)

    def extend(self, other: "RewardOutput") -> None:
        """Append the results for further completions."""
        self.scores += other.scores
        self.extras += other.extras
        self.metrics += other.metrics


class Reward:
    """A loaded reward function. `given` is the function itself, if it was passed from Python."""

    def __init__(self, config: RewardConfig, given: Callable[..., Any] | None = None) -> None:
        self.config, self.is_importable = config, given is None
        if given is None and ":" not in config.function and config.function not in BUILT_IN:
            raise Refusal(
                f"rewards: {config.function!r} is not built in ({', '.join(BUILT_IN)}). "
                "Name your own as file.py:function."
            )
        self.built_in = None if given else BUILT_IN.get(config.function)
        function: Any = self.built_in.function if self.built_in else given
        function = function or load_function(config.function, "rewards")
        self.name = config.name or config.function.rpartition(":")[2]
        try:
            self._function: Any = function(**config.args) if config.factory else function
            parameters = inspect.signature(self._function).parameters.values()
        except Exception as error:
            raise Refusal(
                f"rewards: {config.function} gave no function: {describe(error)}"
            ) from None
        self._args = {} if config.factory else config.args
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self._takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
        self._accepted = {p.name for p in named}
        self._required = {p.name for p in named if p.default is p.empty}
        self.style = "verl" if "solution_str" in self._accepted else "trl"
        if self.built_in:
            self.style = "built-in"
        self.is_async = any(
            map(inspect.iscoroutinefunction, (self._function, self._function.__call__))
        )

    @property
    def may_report(self) -> bool:
        """Whether it can add numbers of its own to the logs."""
        logs = self._takes_any or {"log_metric", "log_extra"} & self._accepted
        return self.style == "verl" or bool(logs)

    @property
    def call_seconds(self) -> float | None:
        """The time after which one call is given up and scores 0, if there is one."""
        return self.built_in.call_seconds if self.built_in else None

    @property
    def counts_tokens(self) -> bool:
        """Whether it needs a completion's token ids."""
        return ("tokens" if self.style == "built-in" else "completion_ids") in self._required

    def check(self, rows: Sequence[Row]) -> None:
        """Refuse a function that could not be called on these rows, or could never score one."""
        offered = {"built-in": {"text", "answer", "tokens"}, "verl": _VERL_KEYWORDS}.get(self.style)
        offered = offered or _TRL_KEYWORDS | {name for row in rows for name in row.columns}
        if missing := sorted(self._required - offered - set(self._args)):
            raise Refusal(
                f"rewards: {self.name} needs {missing[0]!r}, which is not in its args and not "
                f"among what it is given: {', '.join(sorted(offered))}."
            )
        if not self._takes_any and (unknown := sorted(set(self._args) - self._accepted)):
            raise Refusal(f"rewards: {self.name} takes no argument {unknown[0]!r}.")
        if not self.built_in:
            return
        try:
            if self._args:
                self._function(**self._keywords(text="", answer="1", tokens=0))
        except Exception as error:
            raise Refusal(
                f"rewards: {self.name} cannot use the args {self._args}: {error}"
            ) from None
        read = self.built_in.read_truth
        for row in rows:
            if read and (row.answer is None or read(row.answer) is None):
                raise Refusal(
                    f"{row.origin}: the {self.name} reward cannot use the answer "
                    f"{row.answer!r:.60}. Mend the row (decimals take a point), or name the "
                    "answer's column with data.answer_field."
                )

    def __call__(self, items: Sequence[Item], step: int, planned_steps: int) -> RewardOutput:
        """Score completions in this process. A function's own errors pass through."""
        if self.style == "trl":
            return self._batch(items, SimpleNamespace(global_step=step, max_steps=planned_steps))
        output = RewardOutput()
        for result in _awaited([self._function(**self._single(*item)) for item in items]):
            extras = dict(result) if isinstance(result, Mapping) else {"score": result}
            if "score" not in extras:
                raise ValueError(f"it returned a dict without `score`: {result!r:.80}")
            output.scores.append(_score(extras.pop("score")))
            output.extras.append({str(name): _plain(value) for name, value in extras.items()})
        return output

    def _keywords(self, **offered: Any) -> dict[str, Any]:
        return {
            k: v for k, v in offered.items() if self._takes_any or k in self._accepted
        } | self._args

    def _single(self, row: Row, completion: Completion) -> dict[str, Any]:
        if self.style == "built-in":
            return self._keywords(
                text=completion.text, answer=row.answer, tokens=len(completion.ids)
            )
        stored = row.columns.get("reward_model")
        truth = (
            stored.get("ground_truth")
            if isinstance(stored, Mapping)
            else row.columns.get("ground_truth")
        )
        return self._keywords(
            data_source=row.columns.get("data_source"),
            solution_str=completion.text,
            ground_truth=row.answer if truth is None else truth,
            extra_info=row.columns.get("extra_info") or {},
        )

    def _batch(self, items: Sequence[Item], state: SimpleNamespace) -> RewardOutput:
        output = RewardOutput(extras=[{} for _ in items])

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for extras, value in zip(output.extras, values, strict=False):
                extras[column] = _plain(value)

        names = {name for row, _ in items for name in row.columns} | self._required
        names -= {"prompt", "completion", *self._args}
        offered: dict[str, Any] = {
            n: [row.columns.get(n) for row, _ in items] for n in sorted(names)
        }
        offered |= {
            "prompts": [row.prompt for row, _ in items],
            "completions": [
                c.text
                if isinstance(row.prompt, str)
                else [{"role": "assistant", "content": c.text}]
                for row, c in items
            ],
            "trainer_state": state,
            "log_metric": lambda name, value: output.metrics.append((name, float(value))),
            "log_extra": log_extra,
        }
        if self._takes_any or "completion_ids" in self._accepted:  # Lists of ids are costly.
            offered["completion_ids"] = [completion.ids.tolist() for _, completion in items]
        [results] = _awaited([self._function(**self._keywords(**offered))])
        if (
            isinstance(results, str | Mapping)
            or not hasattr(results, "__len__")
            or len(results) != len(items)
        ):
            raise ValueError(
                f"it must return {len(items)} numbers, one for each completion, not {results!r:.80}"
            )
        output.scores = [_score(result) for result in results]
        return output


def _awaited(results: list[Any]) -> list[Any]:
    """Await coroutines side by side, on one lasting loop, which clients that they keep rely on."""
    if not any(map(inspect.isawaitable, results)):
        return results

    async def together() -> list[Any]:
        return await asyncio.gather(*results)

    with _LOOP_LOCK:  # Two functions may be the first at once, and `cache` would make two loops.
        future = asyncio.run_coroutine_threadsafe(together(), _event_loop())
    try:
        return future.result()
    finally:
        future.cancel()


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="async rewards", daemon=True).start()
    return loop


def _score(result: Any) -> float | None:
    if result is None:
        return None
    if isinstance(result, str) or not hasattr(result, "__float__") or not abs(float(result)) < 1e18:
        raise ValueError(
            f"it returned {result!r:.80}, which is no finite number. Return None for no score"
        )
    return float(result)


def _plain(value: Any) -> float | str | None:
    """Keep an extra as a number if it is one, and as text otherwise."""
    if value is None or isinstance(value, str):
        return value
    try:
        return float(value) if math.isfinite(value) else None
    except (TypeError, ValueError):
        return str(value)
