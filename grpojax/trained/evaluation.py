"""`grpojax eval`: mean reward with its interval, pass@k and maj@k, each over distinct rows."""

import itertools
import math
import random
import statistics
import tempfile
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from grpojax.config.schema import Config
from grpojax.errors import Refusal, RunFailure
from grpojax.metrics import require
from grpojax.models.loading import load
from grpojax.models.sharding import make_mesh
from grpojax.planning import process
from grpojax.planning.plan import ModelFiles, first_day, make_plan
from grpojax.records.folder import RunFolder
from grpojax.rewards.builtin import given_answer
from grpojax.rewards.runner import reward_names
from grpojax.rollout.launching import start_driver
from grpojax.rollout.validation import validate
from grpojax.samples import Completion, Group
from grpojax.trained.weights import with_trained

_Z95 = 1.959964
_VOTES = 200


def evaluate(config: Config, folder: RunFolder | None, step: int) -> dict[str, Any]:
    """Sample the validation rows from a config's initial model, or from a run's step."""
    if not config.data.validation:
        raise Refusal("There is nothing to evaluate on. Add data.validation=FILE.")
    with ExitStack() as stack:
        config = config.changed("rollout", sleep=False, offload=False)
        plan = make_plan(config, for_training=False, day=first_day(folder) if folder else None)
        source = ModelFiles.find(plan.config, weights=True)
        process.take_devices(plan.config, plan.memory_plan.placement, plan.hardware.hosts)
        architecture, placement = plan.memory_plan.architecture, plan.memory_plan.placement
        weights, mesh = source.weights(architecture), make_mesh(placement.fsdp, placement.tensor)
        logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        driver = start_driver(plan, source, mesh, logs, lambda: None, stack)
        params = load(architecture, weights, mesh, config.run.seed)
        if folder:
            params = with_trained(params, architecture, source, folder, step)
        driver.engine.publish(architecture.policy(params), step)
        groups, metrics = validate(plan, driver, step)
    functions = dict(zip(reward_names(plan.rewards), plan.rewards, strict=True))
    decider = config.validation.pass_reward or next(iter(functions))
    built_in = functions.get(decider, plan.rewards[0]).built_in
    return metrics | summary(groups, built_in.read_vote if built_in else given_answer, decider)


def summary(
    groups: Sequence[Group], read_vote: Callable[[str], Hashable], decider: str | None = None
) -> dict[str, Any]:
    """Summarize groups of one size. A sample passes if the reward `decider` gives it 1 or more."""
    completions = [c for group in groups for c in group.completions]
    name = decider or next(iter(completions[0].rewards))
    known = {"reward"}.union(*({*c.rewards, *c.extras} for c in completions))
    require("validation.pass_reward", name, known)

    def passes(completion: Completion) -> bool:
        return (completion.figure(name) or 0) >= 1

    scored = [[c.reward for c in group.completions if c.reward is not None] for group in groups]
    if not (row_means := [statistics.fmean(rewards) for rewards in scored if rewards]):
        raise RunFailure("No reward function gave any completion a score.")
    size = len(groups[0].completions)
    figures = {
        "rows": len(groups),
        "samples": size,
        "reward": statistics.fmean(row_means),
        "interval": interval(row_means),
        "pass_reward": name,
    }
    votes = [[(_vote(c, read_vote), passes(c)) for c in group.completions] for group in groups]
    for k in sorted({size, *(2**power for power in range(size.bit_length()))}):
        figures[f"pass@{k}"] = statistics.fmean(
            pass_at(k, size, sum(map(passes, g.completions))) for g in groups
        )
        figures[f"maj@{k}"] = statistics.fmean(majority_at(k, of_group) for of_group in votes)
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


def _vote(completion: Completion, read_vote: Callable[[str], Hashable]) -> str:
    """Read the answer that a completion gives. One that gives none votes for its own text."""
    answer = read_vote(completion.text)
    return completion.text.strip() if answer is None else str(answer)
