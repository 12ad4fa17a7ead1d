"""Completions as lines of `samples/` and `validation/`, with all that a reward function saw."""

import json
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import groupby
from operator import itemgetter
from statistics import fmean
from typing import Any

import numpy as np

from grpojax.chat.tokenizer import Tokenizer
from grpojax.errors import Refusal
from grpojax.records import files
from grpojax.runtime.masking import without_keys
from grpojax.runtime.plain_data import as_json
from grpojax.types import Branch, Episode, Group, Prompt, Row, Transcript

Line = Mapping[str, Any]
_REPEATED_ROW_CHARACTERS = 2**14
"""A larger row, such as one with a program's tests, is only in the first line of its group."""


def worst_groups(groups: Sequence[Group], advantages: Iterable[float]) -> set[int]:
    """Pick the group of the lowest reward, that of the longest episode, and that of the most push.

    An episode's push on the weights is its tokens times its advantage.
    """
    remaining, signs = iter(advantages), []
    for group in groups:
        rewards = [one.reward for one in group.episodes if one.reward is not None]
        lengths = [one.own_tokens for one in group.episodes]
        pushes = [abs(next(remaining)) * length for length in lengths]
        signs.append((-fmean(rewards or [-np.inf]), max(lengths), max(pushes)))
    return set(np.argmax(signs, axis=0).tolist()) if signs else set()


def sample_lines(
    groups: Sequence[Group],
    advantages: Iterable[float],
    tokenizer: Tokenizer,
    chosen: Container[int] | None = None,
) -> bytes:
    """Write a line for each branch of the `chosen` groups, or all. An episode has an advantage."""
    remaining, lines = iter(advantages), []
    for number, group in enumerate(groups):
        own = [next(remaining) for _ in group.episodes]
        if chosen is not None and number not in chosen:
            continue
        for place, (episode, line) in enumerate(zip(group.episodes, _lines(group), strict=True)):
            line |= {"advantage": own[place], "engine_epoch": episode.engine_epoch}
            for n, branch in enumerate(episode.branches):
                texts = _texts(branch, episode, group.prompt_of(episode), tokenizer)
                where = {"group": number, "episode": place, "branch": n}
                lines.append(files.json_line(where | line | _tokens(branch) | texts))
                if _is_large(line.get("row")):
                    del line["row"]
    return b"".join(lines)


def completion_lines(groups: Sequence[Group]) -> bytes:
    """Write the completions of a validation or an evaluation."""
    return b"".join(files.json_line(line) for group in groups for line in _lines(group))


def groups_in(lines: Iterable[Line], name: str) -> list[Group]:
    """Undo either of those, as far as scoring needs it."""
    groups: list[Group] = []
    before = None
    for number, branches in by_episode(lines):
        line = branches[0]
        origin, place = f"{name}, line {number}", (line.get("group"), line["row_id"])
        if place != before:
            if "row" not in line:
                raise Refusal(
                    f"{origin} lacks its `row`, without which the rewards would not be those of "
                    "training. A large row is only in the first line of its group."
                )
            row = Row(line["row_id"], origin, answer=line["answer"], **line["row"])
            row = replace(row, source=line["source"])
            groups.append(Group(len(groups), Prompt(row, line["prompt"], np.zeros(0, np.int32))))
        group, before = groups[-1], place
        episode = _episode(branches, group.prompt)
        groups[-1] = replace(group, episodes=(*group.episodes, episode))
    return groups


def by_episode(lines: Iterable[Line]) -> list[tuple[int, list[Line]]]:
    """Join each episode's lines, with the number of the first. One with no `branch` is a first."""
    episodes: list[tuple[int, list[Line]]] = []
    for number, line in enumerate(lines, 1):
        if line.get("branch") and episodes:
            episodes[-1][1].append(line)
        else:
            episodes.append((number, [line]))
    return episodes


def _texts(
    branch: Branch, episode: Episode, prompt: Prompt, tokenizer: Tokenizer
) -> dict[str, Any]:
    """Give a branch's own texts, where they are not its episode's.

    One of several also has its `pieces`, with special tokens: [false, "shown"], [true, "sampled"].
    """
    decode = partial(tokenizer.inner.backend_tokenizer.decode, skip_special_tokens=False)
    texts: dict[str, Any] = {}
    if branch.prompt.key != prompt.input.key:
        texts["prompt"] = decode(branch.prompt.ids.tolist())
    if branch is not episode.last_branch:
        [texts["completion"]] = tokenizer.decode([branch.ids])
    if len(episode.branches) > 1:
        tokens = zip(branch.sampled.tolist(), branch.ids.tolist(), strict=True)
        runs = groupby(tokens, key=itemgetter(0))
        texts["pieces"] = [(own, decode([token for _, token in run])) for own, run in runs]
        texts["turn_numbers"] = branch.turn_numbers
    return texts


def _tokens(branch: Branch) -> dict[str, Any]:
    return {
        "length": len(branch.ids),
        "prompt_ids": branch.prompt.ids.tolist(),
        "completion_ids": branch.ids.tolist(),
        "logprobs": branch.logprobs.tolist(),
        "sampled": branch.sampled.tolist(),
        "token_versions": branch.token_versions().tolist(),
        "policy_version": branch.versions[0][1],
    }


def _lines(group: Group) -> Iterator[dict[str, Any]]:
    row = group.prompt.row
    columns = without_keys(row.columns)
    stored = as_json({"prompt": row.prompt, "columns": columns, "is_padded": row.is_padded})
    is_repeated = not _is_large(stored)
    seen: set[str] = set()
    for number, episode in enumerate(group.episodes):
        line: dict[str, Any] = {
            "row_id": row.id,
            "origin": row.origin,
            "source": row.source,
            "prompt": group.prompt_of(episode).text,
            "answer": row.answer,
            "completion": episode.text,
            "length": len(episode.last_branch.ids),
            "finish_reason": episode.finish_reason,
            "rewards": episode.score.rewards,
            "reward": episode.reward,
            "extras": episode.score.extras,
        }
        if episode.starts_in_thinking:
            line["starts_in_thinking"] = True
        if episode.transcript:
            rest = asdict(episode.transcript)
            line["messages"] = rest.pop("messages")
            if failure := rest.pop("failure"):
                line["failure"] = failure
            if rest["opening"]:
                line["opened_prompt"] = group.prompt_of(episode).row.prompt
            line["transcript"] = rest
        if new := [picture for picture in episode.pictures if picture.mark not in seen]:
            line["thumbnails"] = {picture.mark: picture.thumbnail() for picture in new}
            seen |= line["thumbnails"].keys()
        if number == 0 or is_repeated:
            line["row"] = stored
        yield line


def _is_large(row: Any) -> bool:
    return len(json.dumps(row)) > _REPEATED_ROW_CHARACTERS


def _episode(lines: Sequence[Line], prompt: Prompt) -> Episode:
    def branch(line: Line) -> Branch:
        tokens = Branch.given((), line.get("completion_ids", ()), line.get("sampled"))
        return replace(tokens, turn_numbers=line.get("turn_numbers", ()))

    branches = tuple(map(branch, lines))
    line = lines[branches.index(Episode(branches).last_branch)]
    transcript, own_prompt = None, None
    if "transcript" in line:
        transcript = Transcript(line["messages"], **line["transcript"])
    if "opened_prompt" in line:
        own_prompt = replace(prompt, row=replace(prompt.row, prompt=line["opened_prompt"]))
    return Episode(
        branches,
        line["finish_reason"],
        text=line["completion"],
        starts_in_thinking=line.get("starts_in_thinking", False),
        transcript=transcript,
        prompt=own_prompt,
    )
