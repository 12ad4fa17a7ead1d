"""One reward function, and how it wants to be called: as TRL does, as verl does, or built in."""

import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from grpojax.config.functions import load_function
from grpojax.config.sections import RewardConfig, Section
from grpojax.errors import Refusal
from grpojax.rewards.builtin import BUILT_IN
from grpojax.rewards.output import RewardOutput
from grpojax.runtime.awaiting import awaited
from grpojax.runtime.masking import describe
from grpojax.runtime.plain_data import copied
from grpojax.types import Episode, Messages, Row, Transcript, as_messages, conversation
from grpojax.worker.forks import ending_forks

Item = tuple[Row, Episode]
_Args = TypeVar("_Args", bound=Section)
_VERL_KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")
_KEYWORDS = {
    "built-in": {"text", "answer", "tokens"},
    "verl": set(_VERL_KEYWORDS),
    "verl batch": {f"{keyword}s" for keyword in _VERL_KEYWORDS},
    "trl": {"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"},
}
_TEXT_FOR_MESSAGES = re.compile(
    r"string indices must be|'str' object has no attribute '(get|append|copy)'"
    r'|concatenate str \(not "list"\)|concatenate list \(not "str"\)'
)


class Position(NamedTuple):
    """How far a run has come: the steps done, the steps planned, and the steps in an epoch."""

    step: int = 0
    planned_steps: int = 0
    epoch_steps: float = 1

    def trainer_state(self) -> SimpleNamespace:
        """Give that under the names of transformers' `TrainerState`."""
        return SimpleNamespace(
            global_step=self.step,
            max_steps=self.planned_steps,
            epoch=self.step / self.epoch_steps,
            num_train_epochs=math.ceil(self.planned_steps / self.epoch_steps),
            is_world_process_zero=True,
            is_local_process_zero=True,
        )


class Reward:
    """A loaded reward function. `given` is the function itself, if it was passed from Python."""

    is_needed = False
    """Whether a completion that it gives no score has no total either."""
    is_summed = True
    """Whether its score is a term of the total, or else only logged."""

    def __init__(self, config: RewardConfig, given: Callable[..., Any] | None = None) -> None:
        self.config, self.is_importable = config, given is None
        if given is None and ":" not in config.reference and config.function not in BUILT_IN:
            raise Refusal(
                f"rewards: {config.function!r} is not built in ({', '.join(BUILT_IN)}, code, "
                "reasoning_gym, judge). Name your own as file.py:function, or a reward model as "
                "{model: NAME}."
            )
        self.built_in = None if given else BUILT_IN.get(config.reference)
        function: Any = self.built_in.function if self.built_in else given
        function = function or load_function(config.reference, "rewards")
        self.name = config.name or config.reference.rpartition(":")[2]
        if given and config.workers not in (0, "auto"):
            raise Refusal(
                f"rewards: {self.name} was passed from Python, and its `workers` could not import "
                "it. Name it as file.py:function, or unset `workers`."
            )
        if self.call_seconds and config.workers == 0:
            raise Refusal(
                f"rewards: {self.name} needs processes that can be killed. Unset its `workers`."
            )
        try:
            self._function: Any = function(**copied(config.args)) if config.factory else function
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
        marks = {"solution_str": "verl", "solution_strs": "verl batch"}
        self.style = next((marks[name] for name in marks if name in self._accepted), "trl")
        if self.built_in:
            self.style = "built-in"
        self.is_async = any(
            map(inspect.iscoroutinefunction, (self._function, self._function.__call__))
        )

    @property
    def may_report(self) -> bool:
        """Whether it can add numbers of its own to the logs."""
        logs = self._takes_any or {"log_metric", "log_extra"} & self._accepted
        return self.style.startswith("verl") or bool(logs)

    @property
    def needs_instances(self) -> bool:
        """Whether it names `environments`, which must then be open while it runs."""
        return self.style == "trl" and "environments" in self._accepted

    @property
    def takes_instances(self) -> bool:
        """Whether it is given `environments`, be it only among its `**kwargs`."""
        is_here = self.config.workers in (0, "auto")
        return self.needs_instances or (self.style == "trl" and self._takes_any and is_here)

    @property
    def takes_batches(self) -> bool:
        """Whether one call scores several completions."""
        return self.style in ("trl", "verl batch")

    @property
    def call_seconds(self) -> float | None:
        """The CPU time after which one call is given up and scores 0, if there is one."""
        return self.built_in.call_seconds if self.built_in else None

    @property
    def counts_tokens(self) -> bool:
        """Whether it needs a completion's token ids."""
        return ("tokens" if self.style == "built-in" else "completion_ids") in self._required

    @property
    def counts(self) -> list[str]:
        """What it counts in each batch, to be logged under its name."""
        return ["timeouts"] if self.call_seconds else []

    def close(self) -> None:
        """End any work that is still under way."""

    def read_args(self, schema: type[_Args], hint: str) -> _Args:
        """Check its `args`. pydantic's own message would repeat their values, keys included."""
        try:
            return schema(**self.config.args)
        except ValidationError as error:
            problem = error.errors()[0]
            key, reason = problem["loc"][0], problem["msg"].removeprefix("Value error, ")
            raise Refusal(f"rewards: {self.name}, args.{key}: {reason}. {hint}") from None

    def applies_to(self, row: Row) -> bool:
        """Tell whether it scores this row."""
        return self.config.sources is None or row.source in self.config.sources

    def check(self, rows: Sequence[Row], has_instances: bool = False) -> None:
        """Refuse a function that could not be called on these rows, or could never score one."""
        offered = _KEYWORDS[self.style] | ({"environments"} if has_instances else set())
        if has_instances and self.needs_instances and self.config.workers not in (0, "auto"):
            raise Refusal(
                f"rewards: {self.name} takes `environments`, which cannot leave the trainer's "
                "process. Unset its `workers`."
            )
        if self.style == "trl":
            offered = offered | {name for row in rows for name in row.columns}
        if missing := sorted(self._required - offered - set(self._args)):
            raise Refusal(
                f"rewards: {self.name} needs {missing[0]!r}, which is not in its args and not "
                f"among what it is given: {', '.join(sorted(offered))}."
            )
        if not self._takes_any and (unknown := sorted(set(self._args) - self._accepted)):
            raise Refusal(f"rewards: {self.name} takes no argument {unknown[0]!r}.")
        if self.style.startswith("verl"):
            for row in rows:
                if row.answer is None and isinstance(row.columns.get("reward_model"), str):
                    raise Refusal(
                        f"{row.origin}: `reward_model` is text, so {self.name} would get no "
                        "ground_truth. Save the rows as Parquet or JSONL, where it can hold fields."
                    )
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
                    f"{row.answer!r:.60}. It wants {self.built_in.wants}. Mend the row, or name "
                    "the answer's column with data.answer_field."
                )

    def __call__(self, items: Sequence[Item], position: Position) -> RewardOutput:
        """Score completions in this process. A function's own errors pass through."""
        output = RewardOutput(extras=[{} for _ in items])
        if not self.takes_batches:
            calls = [self._keywords(**self._single(*item)) for item in items]
        elif self.style == "trl":
            calls = [self._keywords(**self._as_for_trl(items, position, output))]
        else:
            each = [self._single(*item) for item in items]
            calls = [self._keywords(**{f"{k}s": [one[k] for one in each] for k in _VERL_KEYWORDS})]
        results = []
        with ending_forks():
            for keywords, (row, _) in zip(calls, items, strict=False):
                try:
                    results.append(self._function(**keywords))
                except Exception as error:
                    if all(other is row for other, _ in items) or not self.takes_batches:
                        error.add_note(f"The row is {row.origin}.")
                    raise
            results = awaited(results)
        output.take(results[0] if self.takes_batches else results)
        return output

    def explain(self, error: BaseException) -> str:
        """Describe an error of the function, with its likely cause."""
        if self.style == "trl" and _TEXT_FOR_MESSAGES.search(str(error)):
            return (
                f"{describe(error)}\nIf it wants each prompt and completion as a list of messages "
                "while the rows' prompts are text, give it `as_messages: true`."
            )
        return "\n".join([describe(error), *getattr(error, "__notes__", ())])

    def _keywords(self, **offered: Any) -> dict[str, Any]:
        """Give copies of what the function accepts, so that its changes to them do not last."""
        accepted = {k: v for k, v in offered.items() if self._takes_any or k in self._accepted}
        return {
            name: value if name in ("completion_ids", "environments") else copied(value)
            for name, value in (accepted | self._args).items()
        }

    def _single(self, row: Row, episode: Episode) -> dict[str, Any]:
        if self.style == "built-in":
            text, tokens = episode.last_turn, episode.own_tokens
            return {"text": text, "answer": row.answer, "tokens": tokens}
        stored = row.columns.get("reward_model")
        truth = (stored if isinstance(stored, Mapping) else row.columns).get("ground_truth")
        extra = row.columns.get("extra_info") or {}
        if isinstance(extra, Mapping) and (extra or episode.transcript):
            extra = {**extra, **_added_by_verl(episode.transcript)}
        return {
            "data_source": row.columns.get("data_source", row.source),
            "solution_str": episode.text,
            "ground_truth": row.answer if truth is None else truth,
            "extra_info": extra,
        }

    def _as_for_trl(
        self, items: Sequence[Item], position: Position, output: RewardOutput
    ) -> dict[str, Any]:
        def shaped(row: Row, role: str, content: str | Messages) -> str | Messages:
            is_chat = self.config.as_messages or not isinstance(row.prompt, str)
            return as_messages(content, role) if is_chat else content

        names = {name for row, _ in items for name in row.columns} | self._required
        names -= {"prompt", "completion", *self._args}
        offered: dict[str, Any] = {
            n: [row.columns.get(n) for row, _ in items] for n in sorted(names)
        }
        offered |= {
            "prompts": [shaped(row, "user", row.prompt) for row, _ in items],
            "completions": [shaped(row, "assistant", e.text) for row, e in items],
            "trainer_state": position.trainer_state(),
            "log_metric": output.log_metric,
            "log_extra": output.log_extra,
        }
        if played := [(row, e, e.transcript) for row, e in items if e.transcript]:
            offered["prompts"] = [conversation(row, e, None)[0] for row, e, _ in played]
            offered["completions"] = [transcript.messages for *_, transcript in played]
        if any(episode.instance is not None for _, episode in items):
            offered["environments"] = [episode.instance for _, episode in items]
        if self._takes_any or "completion_ids" in self._accepted:  # Lists of ids are costly.
            offered["completion_ids"] = [episode.last_branch.ids.tolist() for _, episode in items]
        return offered


def _added_by_verl(transcript: Transcript | None) -> dict[str, Any]:
    """verl counts the prompt, the model's messages and the rounds of replies as turns.

    So a single completion has 2, and an answer after two calls in one message has 4.
    """
    always: dict[str, Any] = {"turn_scores": [], "rollout_reward_scores": {}}
    if not transcript:
        return {**always, "tool_rewards": [], "num_turns": 2}
    sides = groupby(message["role"] == "assistant" for message in transcript.messages)
    return {
        **transcript.extra_fields,
        **always,
        "tool_rewards": list(transcript.call_rewards),
        "num_turns": 1 + len(list(sides)),
    }
