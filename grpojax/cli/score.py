"""The score command: one reward, on a run's own completions or on any rows that have some."""

import json
import re
import tempfile
from argparse import Namespace
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from grpojax.chat.messages import opens_thinking, read_prompt
from grpojax.cli.rows import config_for
from grpojax.config.schema import Config
from grpojax.data.rows import read_rows
from grpojax.errors import Refusal
from grpojax.records.folder import RunFolder
from grpojax.records.sample_lines import groups_in
from grpojax.rewards.conventions import Position, Reward
from grpojax.rewards.kinds import reward_of
from grpojax.rewards.runner import RewardRunner, with_scores
from grpojax.runtime.buckets import Place, local_copy, place
from grpojax.runtime.masking import refuse_masks
from grpojax.types import Branch, Episode, Group, Prompt, Row, as_messages

_OF_A_CALL = "args", "factory", "as_messages", "revision", "overlong"


def score_command(args: Namespace) -> int:
    """Print one reward for each completion."""
    file = place(args.file).absolute()
    is_a_runs = _is_a_runs(Path(local_copy(str(file))))
    run = RunFolder(file.parent.parent)
    start = run.manifest()["starts"][-1] if is_a_runs and run.manifest() else {}
    config = _config(args, start)
    reward = reward_of(config, 0)
    if is_a_runs:
        groups = groups_in(RunFolder(file.parent).records(file.name), args.file)
    else:
        reads_prompts = bool(reward.config.model) or reward.config.function == "judge"
        rows = read_rows(config.data.train, "FILE", config.data, needs_prompt=reads_prompts)
        groups = [_group(number, row) for number, row in enumerate(rows)]
    _check(reward, groups)
    with (
        tempfile.TemporaryDirectory() as logs,
        closing(RewardRunner([reward], Path(logs))) as runner,
    ):
        if config.rewards[0].model:
            from grpojax.training.build.frozen_models import on_one_cpu  # It brings in JAX.

            runner.add_model(0, on_one_cpu(config))
        position = _position(file, run) if start else Position()
        scores, _ = runner.score(groups, position, runner.by_models(groups))
    for group in with_scores(groups, scores):
        for one in group.episodes:
            extras = {name: value for name, value in one.score.extras.items() if name != "reward"}
            print(json.dumps({"reward": one.reward} | extras))
    return 0


def _is_a_runs(file: Path) -> bool:
    with suppress(OSError, ValueError, TypeError), file.open("rb") as lines:
        first = dict(json.loads(lines.readline()))
        return "row_id" in first and bool(first.keys() & {"row", "advantage"})
    return False


def _config(args: Namespace, start: dict[str, Any]) -> Config:
    """Call the reward as the run did, if it had it. But nothing goes to a server that it names."""
    kind = "model" if ":" not in args.reward and "/" in args.reward else "function"
    entry: dict[str, Any] = {kind: args.reward}
    data = {}
    if start:
        ran = Config.model_validate(start["config"])
        data = ran.data.model_dump(include={"system_prompt", "template_args"})
        named = config_for(args.file, [], entry).rewards[0].reference
        same = [one for one in ran.rewards if one.reference == named != "judge"]
        entry |= same[0].model_dump(include={*_OF_A_CALL}) if same else {}
        if same and named == "code":
            entry["args"].pop("url", None)
    config = config_for(args.file, args.overrides, entry, **data)
    refuse_masks(config.model_dump())
    return config


def _position(file: Place, run: RunFolder) -> Position:
    """Give `trainer_state` as it was. A step's samples are scored before that step is done."""
    start, named = run.manifest()["starts"][-1], re.search(r"_(\d+)", file.name)
    step = int(named[1]) - (file.parent.name == "samples") if named else 0
    epoch_steps = start["train_rows"] / start["config"]["rollout"]["prompts_per_step"]
    return Position(step, start["planned_steps"], epoch_steps)


def _check(reward: Reward, groups: list[Group]) -> None:
    reward.check([group.prompt.row for group in groups])
    if not reward.counts_tokens:
        return
    for group in groups:
        row = group.prompt.row
        lacks_ids = any(one.text and not len(one.ids) for one in group.episodes)
        if lacks_ids and row.columns.get("completion_ids") is None:
            raise Refusal(
                f"{row.origin}: {reward.name} counts tokens, so each row needs `completion_ids`."
            )


def _group(number: int, row: Row) -> Group:
    text, ids = row.columns.get("completion"), row.columns.get("completion_ids")
    if isinstance(text, list):
        try:
            messages = as_messages(read_prompt(text, "completion", True, row.is_padded))
        except ValueError as problem:
            raise Refusal(f"{row.origin}: {problem}") from None
        text = messages[-1].get("content")
    if not isinstance(text, str | int | float):
        raise Refusal(f"{row.origin}: `completion` must be text or a list of messages.")
    branch = replace(Branch.given(), ids=np.array(ids or [], object))
    opens = opens_thinking(row.prompt if isinstance(row.prompt, str) else "", row.messages)
    episode = Episode((branch,), text=str(text), starts_in_thinking=opens)
    return Group(number, Prompt(row, "", branch.prompt.ids), (episode,))
