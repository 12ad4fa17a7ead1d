"""`grpojax eval`: mean reward with its interval, pass@k and maj@k, each over distinct rows."""

import itertools
import math
import random
import statistics
import tempfile
from collections.abc import Hashable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from grpojax.config.schema import Config
from grpojax.errors import Refusal, RunFailure
from grpojax.models.tensors import without_value_head
from grpojax.placement import process
from grpojax.records.folder import RunFolder
from grpojax.rewards.answers import final_number, last_boxed, last_number
from grpojax.rewards.builtin import chosen_letter
from grpojax.samples import Completion, Group
from grpojax.training.crew import Sampler
from grpojax.training.plan import Source, make_plan
from grpojax.training.stored import with_trained

_Z95 = 1.959964
_VOTES = 200


def evaluate(config: Config, folder: RunFolder | None, step: int) -> dict[str, Any]:
    """Sample the validation rows from a config's initial model, or from a run's step."""
    if not config.data.validation:
        raise Refusal("There is nothing to evaluate on. Add data.validation=FILE.")
    with ExitStack() as stack:
        plan = make_plan(config.changed("rollout", sleep=False, offload=False), for_training=False)
        source = Source.find(plan.config, weights=True)
        process.take_devices(plan.config, plan.budget.placement, plan.hardware.hosts)
        sampler = Sampler(
            plan,
            source,
            Path(stack.enter_context(tempfile.TemporaryDirectory())),
            lambda: None,
            stack,
        )
        params = sampler.initial_weights()
        if folder:
            params = with_trained(params, plan.budget.architecture, source, folder, step)
        sampler.engine.publish(without_value_head(params), step)
        groups, metrics = sampler.collector.validate(step)
    return metrics | summary(groups)


def summary(groups: Sequence[Group]) -> dict[str, Any]:
    """Summarize groups of one size. A sample passes if its first reward is 1 or more."""
    scored = [[c.reward for c in group.completions if c.reward is not None] for group in groups]
    if not (row_means := [statistics.fmean(rewards) for rewards in scored if rewards]):
        raise RunFailure("No reward function gave any completion a score.")
    size = len(groups[0].completions)
    figures = {
        "rows": len(groups),
        "samples": size,
        "reward": statistics.fmean(row_means),
        "interval": interval(row_means),
    }
    for k in sorted({size, *(2**power for power in range(size.bit_length()))}):
        figures[f"pass@{k}"] = statistics.fmean(
            pass_at(k, size, sum(map(_passes, g.completions))) for g in groups
        )
        figures[f"maj@{k}"] = statistics.fmean(
            majority_at(k, [(_vote(c), _passes(c)) for c in g.completions]) for g in groups
        )
    return figures


def interval(row_means: Sequence[float]) -> list[float] | None:
    """Give a 95% interval of the mean: Wilson's for scores of 0 and 1, else the normal one."""
    count, mean = len(row_means), statistics.fmean(row_means)
    if set(row_means) <= {0, 1}:
        pull = _Z95**2 / count
        reach = _Z95 * math.sqrt((mean * (1 - mean) + pull / 4) / count)
        return [
            max((mean + pull / 2 - reach) / (1 + pull), 0),
            min((mean + pull / 2 + reach) / (1 + pull), 1),
        ]
    if count < 2:
        return None
    reach = _Z95 * statistics.stdev(row_means) / math.sqrt(count)
    return [mean - reach, mean + reach]


def pass_at(k: int, samples: int, passed: int) -> float:
    """Give the chance that k of the samples include a passing one (arXiv 2107.03374)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def majority_at(k: int, votes: Sequence[tuple[Hashable, bool]]) -> float:
    """Give the chance that the commonest answer among k samples passes. Ties share the credit."""
    draws = random.Random(0)
    if math.comb(len(votes), k) <= _VOTES:
        panels: Iterable[Sequence[tuple[Hashable, bool]]] = itertools.combinations(votes, k)
    else:
        panels = (draws.sample(votes, k) for _ in range(_VOTES))

    def credit(panel: Sequence[tuple[Hashable, bool]]) -> float:
        winners = statistics.multimode(answer for answer, _ in panel)
        return statistics.fmean(passes for answer, passes in panel if answer in winners)

    return statistics.fmean(map(credit, panels))


def _passes(completion: Completion) -> bool:
    return (next(iter(completion.rewards.values())) or 0) >= 1


def _vote(completion: Completion) -> Hashable:
    """Read the answer that a completion gives, as the first reward function would."""
    text, first = completion.text, next(iter(completion.rewards))
    if first in ("choice", "exact"):
        return chosen_letter(text) if first == "choice" else text.strip()
    if first not in ("gsm8k", "arithmetic") and (box := last_boxed(text)):
        return "".join(box[1].split())
    number = last_number(text) if first == "arithmetic" else final_number(text)
    return text.strip() if number is None else str(number)
