"""A user's training data: to the learner's samples, and to the groups that a step's record has."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from grpojax.chat.tokenizer import Tokenizer
from grpojax.errors import Refusal
from grpojax.learner.sample import TrainingSample
from grpojax.model_input import ModelInput
from grpojax.planning.plan import Plan
from grpojax.records.files import sha256
from grpojax.training.own_loop import tokens
from grpojax.training.own_loop.sampling import Logprobs
from grpojax.types import Branch, Episode, Group, Messages, Prompt, Row, Score


@dataclass(frozen=True, eq=False)
class Datum:
    """One sequence to score or to train on.

    Attributes:
        prompt: Token ids, or messages or text as for `Trainer.sample`.
        completion: The ids that follow it. Only these have a loss.
        logprobs: What the sampler gave each of those.
        advantages: A number, or one for each token of the completion.
        weights: Each token's factor in the loss, likewise. With 0 a token is only context.
        reward: Only for the records: the metric `reward`, `samples/` and the report.
    """

    prompt: ArrayLike | Messages
    completion: ArrayLike
    logprobs: ArrayLike | None = None
    advantages: ArrayLike | None = None
    weights: ArrayLike = 1.0
    reward: float | None = None


class Checked(NamedTuple):
    """A datum as the learner and as the records take it."""

    sample: TrainingSample
    episode: Episode


def checked(
    plan: Plan,
    data: Iterable[Datum],
    version: int,
    needs: Collection[str] = (),
) -> Iterator[Checked]:
    """Refuse a bad datum by its place. The loss `needs` some optional fields.

    Only what these weights, of this `version`, have sampled is held to the engine's check.
    """
    for number, datum in enumerate([data] if isinstance(data, Datum) else data):
        name = f"data[{number}]"
        if not isinstance(datum, Datum):
            raise Refusal(f"{name} must be a grpojax.Datum, not {datum!r:.60}.")
        prompt = tokens.prompt_ids(plan, datum.prompt, f"{name}.prompt")
        ids = tokens.completion_ids(plan, datum.completion, prompt, f"{name}.completion")
        if missing := [field for field in needs if getattr(datum, field) is None]:
            raise Refusal(f"{name} has no {missing[0]}, which this loss needs.")
        zeros = np.zeros(len(ids), np.float32)
        logprobs, advantages, weights = (
            zeros if given is None else tokens.numbers(given, f"{name}.{field}", ids.shape, *shapes)
            for field, given, shapes in (
                ("logprobs", datum.logprobs, []),
                ("advantages", datum.advantages, [()]),
                ("weights", 1 if datum.weights is None else datum.weights, [()]),
            )
        )
        reward = datum.reward
        reward = None if reward is None else float(tokens.numbers(reward, f"{name}.reward", ()))
        own, origin = None, (plan.config.run.dir, ModelInput(prompt).key, ids.tobytes())
        if isinstance(datum.logprobs, Logprobs) and datum.logprobs.origin == origin:
            own = datum.logprobs.completion
        if plan.memory_plan.set_width and "logprobs" in needs and not own:
            raise Refusal(
                f"{name}: under rollout.top_p or top_k, logprobs must be a sampled completion's "
                "own list, with its prompt and ids. That list carries the sets it was drawn from."
            )
        is_fresh = own and own.version == version and np.array_equal(own.logprobs, logprobs)
        sample = replace(
            TrainingSample.of(0, prompt, ids),
            trained=weights != 0,
            weights=weights,
            advantages=advantages,
            engine_logprobs=logprobs,
            stale_tokens=0 if is_fresh else len(ids),
            routes=own.routes if own else None,
            sets=own.sets if own else None,
        )
        reason, sampled_by = (own.finish_reason, own.version) if own else ("stop", version)
        branch = Branch(ModelInput(prompt), ids, logprobs, sample.trained, ((0, sampled_by),))
        yield Checked(sample, Episode((branch,), reason, score=Score(reward)))


def groups_of(data: Sequence[Checked], tokenizer: Tokenizer) -> tuple[Group, ...]:
    """Make a group of each run of data with one prompt."""
    groups: list[Group] = []
    for key, members in groupby(data, lambda one: ModelInput(one.sample.prefix).key):
        samples, episodes = zip(*members, strict=True)
        ids = samples[0].prefix
        shown = tokenizer.inner.backend_tokenizer.decode(ids.tolist(), skip_special_tokens=False)
        prompt = Prompt(Row(sha256(key)[:16], "Trainer", shown, None, {}), shown, ids)
        texts = zip(episodes, tokenizer.decode([one.ids for one in samples]), strict=True)
        groups.append(Group(len(groups), prompt, tuple(replace(e, text=x) for e, x in texts)))
    return tuple(groups)
