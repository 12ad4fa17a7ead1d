"""Where a run stands, apart from its weights, and how a checkpoint stores that.

`progress.json` has all but the token data of the groups in flight. `ahead.npz` has those, branch
after branch. Branches of the `length` 3 and 2 have the `ids` [:3] and [3:5]. The second also has
`routes_1` and `sets_1` if those were recorded, and `prompt_1` if its prompt is not its episode's.
Images other than the rows' lie there too, each file once.
"""

import io
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from grpojax.chat.vision import Tile
from grpojax.config.callbacks import CallbackState
from grpojax.model_input import Media, ModelInput
from grpojax.records import migrations
from grpojax.records.folder import RunFolder
from grpojax.runtime.pictures import Picture
from grpojax.types import Batch, Branch, Episode, Group, Prompt, Score, SourceState, Transcript

PROGRESS, TOKENS = "progress.json", "ahead.npz"
_ARRAYS: dict[str, type] = {"ids": np.int32, "logprobs": np.float32, "sampled": bool}
_OPTIONAL = "routes", "sets"
_PLAIN = "finish_reason", "engine_epoch", "text", "starts_in_thinking"
_OF_A_BRANCH = "versions", "turn_ends", "turn_numbers"
PromptOf = Callable[..., Prompt]
"""Gives the prompt of a draw, its row, and any opening that an environment added, with pictures."""


def read_stored(folder: RunFolder, step: int) -> dict[str, Any]:
    """Read a checkpoint's JSON, in the latest format."""
    stored = folder.read(f"checkpoints/{step}/{PROGRESS}")
    return stored or migrations.older_progress(folder, step, read_tokens(folder, step))


def read_tokens(folder: RunFolder, step: int) -> dict[str, np.ndarray]:
    """Read a checkpoint's token data."""
    content = folder.content(f"checkpoints/{step}/{TOKENS}")
    return dict(np.load(io.BytesIO(content))) if content else migrations.older_tokens(folder, step)


@dataclass(frozen=True)
class Progress:
    """The counts, the batch source's state, the algorithm's, and the callbacks' (`steering`)."""

    step: int = 0
    useful_updates: int = 0
    source: SourceState = field(default_factory=SourceState)
    algorithm: Mapping[str, float] = field(default_factory=dict)
    steering: CallbackState = CallbackState()

    def to_json(self) -> dict[str, Any]:
        """Give the plain values. Of a prompt, only its place among the rows is stored."""
        source, batch = self.source, self.source.ahead
        ahead = batch and vars(batch) | {"groups": list(map(_outline, batch.groups))}
        return vars(self) | {
            "source": vars(source)
            | {"ahead": ahead, "pending": list(map(_outline, source.pending))}
            | {"ties": bool(source.ties)},
            "steering": asdict(self.steering),
        }

    def tokens(self) -> dict[str, Any]:
        """Join the token data of the groups in flight, and the rows' ties, if there are any."""
        source = self.source
        groups = *(source.ahead.groups if source.ahead else ()), *source.pending
        branches = [(b, g.prompt_of(e)) for g in groups for e in g.episodes for b in e.branches]
        ties = {"ties": np.frombuffer(source.ties, np.uint8)} if source.ties else {}
        if not branches:
            return ties
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(branch, name) for branch, _ in branches], dtype=dtype)
            for name, dtype in _ARRAYS.items()
        }
        for number, (branch, prompt) in enumerate(branches):
            for name in _OPTIONAL:
                if (array := getattr(branch, name)) is not None:
                    arrays[f"{name}_{number}"] = array
            if branch.prompt.key != prompt.input.key:
                arrays[f"prompt_{number}"] = branch.prompt.ids
        for group in groups:
            for picture in _further_pictures(group):
                name = "image_{}_{}_{}".format(picture.mark, *picture.size)
                arrays[name] = np.frombuffer(picture.content(), np.uint8)
        return arrays | ties

    @staticmethod
    def read(
        stored: Mapping[str, Any], arrays: Mapping[str, Any], prompt_of: PromptOf
    ) -> "Progress":
        """Undo `to_json` and `tokens`."""
        source, batch = stored["source"], stored["source"]["ahead"]
        group = _Reader(arrays, prompt_of).group
        ahead = batch and Batch(**batch | {"groups": tuple(map(group, batch["groups"]))})
        groups = {"ahead": ahead, "pending": tuple(map(group, source["pending"]))}
        ties = arrays["ties"].tobytes() if source.get("ties") else b""
        return Progress(
            **{name: stored[name] for name in ("step", "useful_updates", "algorithm")},
            source=SourceState(**source | groups | {"ties": ties}),
            steering=CallbackState(**stored["steering"]),
        )


def _outline(group: Group) -> dict[str, Any]:
    episodes = [
        {
            **{name: getattr(episode, name) for name in _PLAIN},
            "call_log": [(k, None if isinstance(x, Picture) else x) for k, x in episode.call_log],
            "score": vars(episode.score),
            "transcript": episode.transcript and asdict(episode.transcript),
            "branches": [
                {
                    "length": len(branch.ids),
                    **{name: getattr(branch, name) for name in _OF_A_BRANCH},
                    **_media_outline(branch, group.prompt_of(episode)),
                }
                for branch in episode.branches
            ],
        }
        for episode in group.episodes
    ]
    return {"draw": group.draw, "row": group.prompt.index, "episodes": episodes}


def _media_outline(branch: Branch, prompt: Prompt) -> dict[str, Any]:
    def plain(one: Any) -> list[Any]:
        tile = one.load.settings, one.load.picture.mark, one.load.number
        return [one.start, one.length, one.digest, one.grid, tile]

    own = () if branch.prompt.key == prompt.input.key else branch.prompt.media
    found = {"prompt_media": own, "shown_media": branch.shown_media}
    return {name: list(map(plain, media)) for name, media in found.items() if media}


def _further_pictures(group: Group) -> list[Picture]:
    logged = (x for one in group.episodes for _, x in one.call_log if isinstance(x, Picture))
    shown = (picture for one in group.episodes for picture in one.pictures)
    return [x for x in (*logged, *shown) if x not in group.prompt.row.pictures]


class _Reader:
    """Joins outlines with their token data. It must get them in the order of `Progress.tokens`."""

    def __init__(self, arrays: Mapping[str, np.ndarray], prompt_of: PromptOf) -> None:
        self._arrays, self._prompt_of = arrays, prompt_of
        self._numbers, self._end = itertools.count(), 0
        self._pictures: dict[str, Picture] = {}
        for name in (name for name in arrays if name.startswith("image_")):
            _, mark, width, height = name.split("_")
            self._pictures[mark] = Picture(mark, (int(width), int(height)), arrays[name].tobytes())

    def group(self, outline: Mapping[str, Any]) -> Group:
        place, episodes = (outline["draw"], outline["row"]), []
        prompt = self._prompt_of(*place)
        self._pictures |= {picture.mark: picture for picture in prompt.row.pictures}
        for entry in outline["episodes"]:
            transcript = entry["transcript"] and Transcript(**entry["transcript"])
            opening = transcript and transcript.opening
            own = self._prompt_of(*place, opening, self._pictures.values()) if opening else None
            branches = tuple(self._branch(one, own or prompt) for one in entry["branches"])
            plain, score = {name: entry[name] for name in _PLAIN}, Score(**entry["score"])
            plain["call_log"] = [(k, self._pictures.get(k, x)) for k, x in entry["call_log"]]
            episodes.append(
                Episode(branches, score=score, transcript=transcript, prompt=own, **plain)
            )
        return Group(outline["draw"], prompt, tuple(episodes))

    def _branch(self, outline: Mapping[str, Any], prompt: Prompt) -> Branch:
        number, start, arrays = next(self._numbers), self._end, self._arrays
        self._end += outline["length"]
        stored: dict[str, Any] = {name: outline.get(name, ()) for name in _OF_A_BRANCH}
        stored |= {name: arrays[name][start : self._end].astype(x) for name, x in _ARRAYS.items()}
        stored |= {name: arrays.get(f"{name}_{number}") for name in _OPTIONAL}
        start_of_it = prompt.input
        if (ids := arrays.get(f"prompt_{number}")) is not None:
            start_of_it = ModelInput(ids, self._media(outline.get("prompt_media", ())))
        return Branch(
            start_of_it, **stored, shown_media=self._media(outline.get("shown_media", ()))
        )

    def _media(self, outlines: Iterable[Any]) -> tuple[Media, ...]:
        return tuple(
            Media(start, length, digest, tuple(grid), Tile(settings, self._pictures[mark], number))
            for start, length, digest, grid, (settings, mark, number) in outlines
        )
