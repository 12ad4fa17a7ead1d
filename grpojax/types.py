"""The records that pass from the data to the algorithm: rows, prompts, episodes and groups.

Token data are NumPy arrays, with ids in int32 and log-probabilities in float32. A large batch has
tens of millions of tokens, and as Python objects each would cost eight times the memory.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from grpojax import token_sets
from grpojax.model_input import Media, ModelInput, moved
from grpojax.runtime.pictures import Picture

Messages = list[dict[str, Any]]
MixtureState = Mapping[str, tuple[int, float]]
"""For each source of a mixture, the draws that it has had, and those that it is owed."""
CALL_REWARDS = "tool_rewards"
"""The sum of an episode's rewards from verl's tools. As in verl, it is no part of the total."""
_NOTHING = ModelInput(np.zeros(0, np.int32))


def as_messages(content: str | Messages, role: str = "user") -> Messages:
    """Make one message of a text."""
    return [{"role": role, "content": content}] if isinstance(content, str) else content


def with_system_prompt(messages: Messages, system_prompt: str | None) -> Messages:
    """Put one in front of a conversation that has none."""
    if system_prompt and messages[0]["role"] != "system":
        return [*as_messages(system_prompt, "system"), *messages]
    return messages


def with_thinking_opened(text: str) -> str:
    """Begin a turn's text with the `<think>` that its prompt wrote for it."""
    return text if text.lstrip().startswith("<think>") else f"<think>\n{text}"


@dataclass(frozen=True, slots=True)
class Row:
    """One row of a data set. `id` is a hash of its prompt and answer; `origin` says where it is.

    `source` is its source's name in a mixture, and otherwise any `data_source` column.
    `is_padded` says that a null inside it may be Arrow's, for a key that only other rows have.
    `is_plain` keeps a prompt of text out of the chat template. `pictures` are the images whose
    marks stand in its messages.
    """

    id: str
    origin: str
    prompt: str | Messages
    answer: str | None
    columns: Mapping[str, Any]
    source: str | None = None
    is_padded: bool = False
    is_plain: bool = False
    pictures: tuple[Picture, ...] = ()

    @property
    def system(self) -> str:
        """The system message that it has as a column, if any."""
        found = (self.columns.get(name) for name in ("system", "system_prompt"))
        return next((text for text in found if isinstance(text, str) and text.strip()), "")

    @property
    def messages(self) -> Messages:
        """The prompt, in which text is the user's one message."""
        return as_messages(self.prompt)


@dataclass(frozen=True, eq=False)
class Prompt:
    """A row as the model sees it: rendered and tokenized. `index` is its place among the rows."""

    row: Row
    text: str
    ids: np.ndarray
    index: int = 0
    media: tuple[Media, ...] = ()

    @property
    def input(self) -> ModelInput:
        """Its tokens and its images."""
        return ModelInput(self.ids, self.media)


@dataclass(frozen=True)
class Transcript:
    """What went on in an episode, as plain data.

    `messages` follow the prompt, to which the environment's reset added `opening`. `last_turn` is
    the model's last text. `rewards` are those that the episode earned by itself, and `failure`
    says how its environment went wrong, if it did. `extra_fields` are what verl's tools left there.
    """

    messages: Messages
    last_turn: str = ""
    opening: str = ""
    calls: int = 0
    failed_calls: int = 0
    cut_results: int = 0
    call_rewards: Sequence[float] = ()
    rewards: Mapping[str, float | None] = field(default_factory=dict)
    failure: str = ""
    extra_fields: Mapping[str, Any] = field(default_factory=dict)

    @property
    def turns(self) -> int:
        """The number of the model's messages."""
        return sum(message["role"] == "assistant" for message in self.messages)


class Completion(NamedTuple):
    """What one request gave for one seed, under weights of one `version`, in the engine's `epoch`.

    `routes` has the chosen experts, as [tokens, layers, choices], for all that the engine read.
    Under top-p or top-k, `sets` has the `token_sets` of the `ids`.
    """

    ids: np.ndarray
    logprobs: np.ndarray
    finish_reason: str
    version: int
    epoch: int
    routes: np.ndarray | None = None
    sets: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Branch:
    """One sequence to train on: turns, merged while each one's prompt extends the turn before.

    After the prompt P the model says A, a tool adds T, and the model says B. That is one branch
    with the `ids` ATB, of which A and B are `sampled`, and `turn_ends` after A and after B.

    `versions` has a position and the policy's version, from 0 and wherever newer weights took over.
    The first `stale_tokens` depend on older weights than those that train on them. An agent's
    `turn_numbers` say, for each of `turn_ends`, how many turns its episode had begun before.
    `shown_media` are the images among the `ids`, placed from the first of those.
    """

    prompt: ModelInput
    ids: np.ndarray
    logprobs: np.ndarray
    sampled: np.ndarray
    versions: Sequence[Sequence[int]] = ((0, 0),)
    turn_ends: Sequence[int] = ()
    routes: np.ndarray | None = None
    stale_tokens: int = 0
    turn_numbers: Sequence[int] = ()
    sets: np.ndarray | None = None
    shown_media: tuple[Media, ...] = ()

    @property
    def media(self) -> tuple[Media, ...]:
        """All its images, placed from the prompt's first token."""
        return self.prompt.media + moved(self.shown_media, len(self.prompt))

    @staticmethod
    def given(prompt: Any = (), ids: Any = (), sampled: Any = None) -> "Branch":
        """Make one of tokens that no engine gave. All count as sampled, unless those are marked."""
        marks = np.ones(len(ids), bool) if sampled is None else np.asarray(sampled, bool)
        is_whole = isinstance(prompt, ModelInput)
        start = prompt if is_whole else ModelInput(np.asarray(prompt, np.int32))
        return Branch(start, np.asarray(ids, np.int32), np.zeros(len(ids), np.float32), marks)

    @staticmethod
    def split(whole: ModelInput, start: int, sampled: np.ndarray) -> "Branch":
        """Make one of given tokens, of which the prompt has the first so many."""
        rest = whole.after(start)
        return replace(Branch.given(whole.before(start), rest.ids, sampled), shown_media=rest.media)

    @staticmethod
    def begun(prompt: ModelInput, first: Completion) -> "Branch":
        """Open one with a turn. A completion with no `finish_reason` is only a slice of a turn."""
        length = len(first.ids)
        sampled, ends = np.broadcast_to(True, length), (length,) if first.finish_reason else ()
        tokens, versions = (first.ids, first.logprobs, sampled), ((0, first.version),)
        return Branch(prompt, *tokens, versions, ends, first.routes, sets=first.sets)

    def followed_by(self, more: Completion, shown: ModelInput = _NOTHING) -> "Branch":
        """Append a turn or a slice, after any tokens that the model was `shown` before it."""
        ids = np.concatenate([self.ids, shown.ids, more.ids])
        versions, routes = self.versions or ((0, more.version),), more.routes
        if more.version > versions[-1][1]:
            versions = (*versions, (len(ids) - len(more.ids), more.version))
        if routes is not None and self.routes is not None:
            routes = np.concatenate([self.routes, routes[len(self.routes) :]])
        if (sets := more.sets) is not None:
            before = token_sets.empty(len(self.ids)) if self.sets is None else self.sets
            sets = np.concatenate([before, token_sets.empty(len(shown)), sets])
        logprobs = self.logprobs, np.zeros(len(shown), np.float32), more.logprobs
        sampled = self.sampled, np.zeros(len(shown), bool), np.ones(len(more.ids), bool)
        ends = (*self.turn_ends, len(ids)) if more.finish_reason else self.turn_ends
        return Branch(
            self.prompt,
            ids,
            np.concatenate(logprobs),
            np.concatenate(sampled),
            versions,
            ends,
            routes,
            turn_numbers=self.turn_numbers,
            sets=sets,
            shown_media=self.shown_media + moved(shown.media, len(self.ids)),
        )

    def part(self, start: int, end: int, finish_reason: str, epoch: int) -> Completion:
        """Undo `followed_by`, for the turn or slice that lies there."""
        version = max(version for position, version in self.versions if position <= start)
        routes = None if self.routes is None else self.routes[: len(self.prompt) + end - 1]
        ids, logprobs = self.ids[start:end], self.logprobs[start:end]
        sets = token_sets.part(self.sets, start, end)
        return Completion(ids, logprobs, finish_reason, version, epoch, routes, sets)

    def context(self, end: int) -> ModelInput:
        """Give what the model had read before the token at that place."""
        return self.prompt.followed_by(ModelInput(self.ids, self.shown_media).before(end))

    def token_versions(self) -> np.ndarray:
        """Give the policy version of each token."""
        versions = np.empty(len(self.ids), np.int32)
        for position, version in self.versions:
            versions[position:] = version
        return versions


@dataclass(frozen=True)
class Score:
    """What an episode earned. `reward` is the weighted sum of `rewards`, if any is a number.

    `weights` are those of the sum, and `extras` whatever else the reward functions reported.
    """

    reward: float | None = None
    rewards: Mapping[str, float | None] = field(default_factory=dict)
    extras: Mapping[str, Any] = field(default_factory=dict)
    weights: Mapping[str, float] = field(default_factory=dict, compare=False)

    def figure(self, name: str) -> float | None:
        """Look up `reward`, one function's reward, or an extra number."""
        value = self.reward if name == "reward" else self.rewards.get(name, self.extras.get(name))
        return float(value) if isinstance(value, int | float) else None


@dataclass(frozen=True, eq=False)
class Episode:
    """One try at a row, which gets one score. A single turn is one branch of one turn.

    `finish_reason` is empty while it is still being sampled. `starts_in_thinking` says that the
    prompt ended inside `<think>`.

    In an environment it has a `transcript`, and a `prompt` if that is not its group's. `call_log`
    has the name and result of each call and turn of an unfinished one. While it is being
    scored it has the user's environment object as `instance`.
    """

    branches: tuple[Branch, ...]
    finish_reason: str = "stop"
    engine_epoch: int = 0
    text: str = ""
    starts_in_thinking: bool = False
    score: Score = Score()
    transcript: Transcript | None = None
    call_log: Sequence[tuple[str, Any]] = ()
    prompt: Prompt | None = None
    instance: Any = None

    @property
    def ids(self) -> np.ndarray:
        """All that followed the branches' prompts."""
        if len(self.branches) == 1:
            return self.branches[0].ids
        return np.concatenate([branch.ids for branch in self.branches])

    @property
    def last_branch(self) -> Branch:
        """The one with its last turn."""
        if len(self.branches) == 1:
            return self.branches[0]
        return max(self.branches, key=lambda branch: max(branch.turn_numbers, default=-1))

    @property
    def own_tokens(self) -> int:
        """Its length without what an environment added."""
        if self.transcript:
            return sum(int(np.count_nonzero(branch.sampled)) for branch in self.branches)
        return len(self.ids)

    @property
    def first_version(self) -> int:
        """The version of the oldest weights that it was sampled with."""
        return min(branch.versions[0][1] for branch in self.branches)

    @property
    def reward(self) -> float | None:
        """Its total."""
        return self.score.reward

    @property
    def last_turn(self) -> str:
        """The text in which the model's answer is looked for. A tool's result is no answer."""
        if self.transcript:
            return self.transcript.last_turn
        return with_thinking_opened(self.text) if self.starts_in_thinking else self.text

    @property
    def pictures(self) -> list[Picture]:
        """The images that the model was shown."""
        loads: list[Any] = [one.load for branch in self.branches for one in branch.media]
        return list({load.picture.mark: load.picture for load in loads}.values())

    @property
    def has_failed(self) -> bool:
        """Whether its environment went wrong, so that it is neither scored nor trained on."""
        return self.finish_reason == "failed"


def conversation(
    row: Row, episode: Episode, system_prompt: str | None
) -> tuple[Messages, Messages]:
    """Give the messages that the policy was shown, and those that followed."""
    shown = episode.prompt.row if episode.prompt else row
    asked = with_system_prompt(shown.messages, shown.system or system_prompt)
    if episode.transcript:
        return asked, episode.transcript.messages
    if asked[-1]["role"] == "assistant":  # It was continued.
        return asked[:-1], as_messages(asked[-1].get("content", "") + episode.text, "assistant")
    return asked, as_messages(episode.last_turn, "assistant")


@dataclass(frozen=True, eq=False)
class Group:
    """One draw of one row, with all its episodes. The same row drawn twice is two groups."""

    draw: int
    prompt: Prompt
    episodes: tuple[Episode, ...] = ()

    def prompt_of(self, episode: Episode) -> Prompt:
        """Give what one of its episodes began with."""
        return episode.prompt or self.prompt

    @property
    def is_finished(self) -> bool:
        """Whether it has been started, and every episode has ended."""
        return bool(self.episodes) and all(episode.finish_reason for episode in self.episodes)


@dataclass(frozen=True, eq=False)
class Batch:
    """The scored groups of one step, the number of the next draw, and figures for the log.

    `turns` is where a mixture's sources stand at that draw.
    """

    groups: tuple[Group, ...]
    cursor: int
    metrics: Mapping[str, float]
    turns: MixtureState = field(default_factory=dict)

    @property
    def tokens(self) -> float:
        """The tokens that were sampled for it, or else those that it demonstrates."""
        return self.metrics.get("tokens/generated", self.metrics.get("tokens/trained", 0))


@dataclass(frozen=True)
class SourceState:
    """Where the source of batches stands between two steps, as data for a checkpoint.

    `cursor` is the first draw that had not been made when the last step's batch was complete, and
    `turns` is where a mixture stood then. `ahead` is the next batch, if it has been sampled.
    `pending` has the groups that have been started for later ones. `share` is the recent share of
    informative groups. `ties` has a count for each row, if rows are drawn by difficulty.
    """

    cursor: int = 0
    turns: MixtureState = field(default_factory=dict)
    ahead: Batch | None = None
    pending: tuple[Group, ...] = ()
    share: float | None = None
    ties: bytes = b""
