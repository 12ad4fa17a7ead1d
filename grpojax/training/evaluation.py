"""`grpojax eval`: mean reward with its interval, pass@k and maj@k, each over distinct rows."""

import itertools
import logging
import math
import os
import random
import statistics
import tempfile
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from grpojax.config.functions import standing_for
from grpojax.config.loading import dotted
from grpojax.config.schema import Config
from grpojax.errors import Refusal, RunFailure
from grpojax.models.loading import load
from grpojax.placement import process
from grpojax.planning import frozen_files, stages
from grpojax.planning.model_files import ModelFiles
from grpojax.planning.plan import Plan, make_plan
from grpojax.planning.python_objects import (
    ConfigSource,
    Entry,
    Factory,
    GivenRows,
    PythonObjects,
    load_with_objects,
)
from grpojax.records import console, migrations
from grpojax.records.folder import RunFolder, write_file
from grpojax.records.sample_lines import completion_lines
from grpojax.rewards.assignment import reward_names
from grpojax.rewards.builtin import given_answer
from grpojax.rewards.summary import PassReward, pass_at, verdicts
from grpojax.runtime.buckets import Place, place
from grpojax.runtime.masking import masked, masking_output
from grpojax.runtime.metrics import means
from grpojax.runtime.plain_data import digest
from grpojax.training import stored
from grpojax.training.build.frozen_models import load_reward_models
from grpojax.training.build.rollout import Rollout
from grpojax.training.identity import scoring_files
from grpojax.training.weights import check_own_tokenizer, choose_step, with_trained
from grpojax.types import Episode, Group, Row

_Z95 = 1.959964
_VOTES = 200
ReadVote = Callable[[str], Hashable]
log = logging.getLogger(__name__)


def evaluate(
    run: ConfigSource,
    *,
    step: int | str | None = None,
    rewards: Sequence[Entry] | None = None,
    overrides: Mapping[str, Any] | None = None,
    data: GivenRows | None = None,
    validation: GivenRows | None = None,
    tools: Sequence[Callable[..., Any] | str] | None = None,
    environment_factory: Factory | Mapping[str, Factory] | None = None,
    agent: Factory | Sequence[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    trust_run: bool = False,
) -> dict[str, Any]:
    """Score a run's step on the validation rows, and give the figures of `grpojax eval --json`.

    Args:
        run: A run's folder. A config, in any form that `train` takes, stands for its initial model.
        step: A saved step, 0 for the initial model, or "best". The latest by default.
        rewards: As for `train`, and so are `overrides`, `data`, `validation`, `tools`, `agent`
            and `environment_factory`. `data` is needed only if rows are held out of it.
        out: The file for the completions, which go under `eval/` in the run's folder by default.
        trust_run: Also run code that lies in the run's folder, and use the commands and servers
            that it names.

    Raises:
        Refusal: The input cannot be used.
        RunFailure: The completions could not be sampled or scored.
    """
    own = {
        "rewards": rewards,
        "environment.tools": tools,
        "environment.factory": environment_factory,
        "environment.agent": agent,
    }
    changes = {**(overrides or {}), **{key: x for key, x in own.items() if x is not None}}
    with masking_output(), console.logging_to(console.terminal(quiet=True)):
        file = place(out) if out else None
        if not (isinstance(run, str | os.PathLike) and place(run).is_dir()):
            if step is not None:
                raise Refusal("--step needs a run folder, not a config.")
            return _evaluate(*load_with_objects(run, changes, data, validation), None, 0, file)
        folder = RunFolder.open(place(run))
        config, given = load_with_objects(stored.portable_config(folder), changes, data, validation)
        if not trust_run:
            stored.refuse_what_needs_trust(folder, config, dotted(changes))
        given = migrations.with_pickles(folder, config, given, trust_run)
        check_own_tokenizer(ModelFiles.find(config, weights=False), folder)
        chosen = choose_step(folder, config, None if step is None else str(step))
        return _evaluate(config, given, folder, chosen, file)


def _evaluate(
    config: Config, given: PythonObjects, folder: RunFolder | None, step: int, out: Place | None
) -> dict[str, Any]:
    if not config.data.validation:
        raise Refusal("There is nothing to evaluate on. Add data.validation=FILE.")
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        home = RunFolder(config.run.dir)
        name = f"eval/step_{step:06}_{_settings_digest(config)}.jsonl"
        stack.enter_context(standing_for(given.others))
        config = config.changed("rollout", sleep=False, offload=False)
        config = config.changed("algorithm", advantage=None, loss=None)
        config = config.model_copy(update={"callbacks": []})
        if not (folder or stages.kept_model(config)):
            config = config.changed("run", dir=str(scratch))  # An earlier stage is exported there.
        plan = make_plan(config, given, for_training=False, evaluated=folder)
        if folder:
            _warn_of_edited_code(plan, folder, step)
        rollout = loaded_rollout(plan, folder, step, scratch, lambda: None, stack)
        groups, metrics = rollout.validate(step)
    figures = masked(metrics) | summary(
        groups, plan.pass_reward, lambda row: _vote_reader(plan, row)
    )
    try:
        if out:
            write_file(out, completion_lines(groups))
        else:
            home.write(name, completion_lines(groups))
    except RunFailure as failure:
        log.warning("The completions are not kept. Name another place with --out. %s", failure)
        return figures
    return figures | {"completions": str(out or home.path / name)}


def _settings_digest(config: Config) -> str:
    parts = {"model", "data", "rewards", "environment", "rollout", "validation"}
    return digest([config.run.seed, config.model_dump(mode="json", include=parts)])[:8]


def _warn_of_edited_code(plan: Plan, folder: RunFolder, step: int) -> None:
    """Compare with the start that took this step."""
    starts = folder.manifest()["starts"]
    hashes = next((one for one in starts[::-1] if one["step"] < step), starts[0])["hashes"]
    used = hashes["code"] | hashes.get("imports", {})
    for path, found in scoring_files(plan).items():
        if used.get(str(path), found) != found:
            log.warning(
                "%s has been edited, so its functions are not those that the run used at step %d. "
                "These scores cannot be compared with the run's own.",
                path,
                step,
            )


def loaded_rollout(
    plan: Plan,
    folder: RunFolder | None,
    step: int,
    logs: Path,
    check_stop: Callable[[], None],
    stack: ExitStack,
) -> Rollout:
    """Start the engine on a run's step, or on the initial model. `stack` ends it."""
    source = frozen_files.find_all(plan.config, trains=False)
    if not Path(plan.config.model.name).is_dir():  # The hub's weights have only just come.
        source.check(plan.memory_plan)
    frozen_files.check_weights(plan.memory_plan.frozen_specs, source.frozen)
    process.take_devices(plan.config, plan.memory_plan.placement, plan.hardware.hosts)
    architecture, placement = plan.memory_plan.architecture, plan.memory_plan.placement
    weights, mesh = source.weights(architecture), placement.mesh.build()
    rollout = Rollout(plan, source, mesh, logs, check_stop, stack)
    load_reward_models(plan, source, mesh, check_stop, rollout.rewards)
    params = load(architecture, weights, mesh, plan.config.run.seed)
    if folder:
        params = with_trained(params, architecture, source, folder, step)
    rollout.engine.publish(architecture.policy(params), step)
    return rollout


def _vote_reader(plan: Plan, row: Row) -> ReadVote:
    functions = dict(zip(reward_names(plan.rewards), plan.rewards, strict=True))
    reward = functions.get(plan.pass_reward(row))
    return reward.built_in.read_vote if reward and reward.built_in else given_answer


def summary(
    groups: Sequence[Group], pass_reward: PassReward, reader: Callable[[Row], ReadVote]
) -> dict[str, Any]:
    """Summarize groups of one size, together and for each source."""
    scored = [[e.reward for e in group.episodes if e.reward is not None] for group in groups]
    if not (row_means := [statistics.fmean(rewards) for rewards in scored if rewards]):
        played = (e.transcript for group in groups for e in group.episodes if e.transcript)
        failure = next((one.failure for one in played if one.failure), "")
        raise RunFailure(f"No reward function gave any completion a score. {failure}".strip())
    size = len(groups[0].episodes)
    figures = {
        "rows": len(groups),
        "scored_rows": len(row_means),
        "samples": size,
        "reward": statistics.fmean(row_means),
        "interval": interval(row_means),
        "pass_reward": ", ".join(dict.fromkeys(pass_reward(g.prompt.row) for g in groups)),
    }
    pairs: list[tuple[str, float]] = []
    for group in groups:
        row, judged = group.prompt.row, verdicts(group, pass_reward)
        votes = [(_vote(episode, reader(row)), passed) for episode, passed in judged]
        if not votes:
            continue
        passing = sum(passed for _, passed in votes)
        for k in sorted({size, *(2**power for power in range(size.bit_length()))}):
            drawn = min(k, len(votes))
            own = {
                f"pass@{k}": pass_at(drawn, len(votes), passing),
                f"maj@{k}": majority_at(drawn, votes),
            }
            pairs += own.items()
            pairs += [(f"{row.source}/{name}", x) for name, x in own.items() if row.source]
    return figures | means(pairs)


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


def _vote(episode: Episode, read_vote: ReadVote) -> str:
    """Read the answer that a completion gives. One that gives none votes for its own text."""
    answer = read_vote(episode.last_turn)
    return episode.last_turn.strip() if answer is None else str(answer)
