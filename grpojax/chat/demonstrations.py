"""Rows for supervised training, as the token ids of the episodes that they show.

A conversation is put together turn by turn, as sampling would build it: each assistant's message as
the template writes a last one, and from its closing token on what an environment's reply would add.
Earlier thinking therefore stays, and the template needs no markers.
"""

import logging
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from grpojax.chat.control import SHIELD, unshielded
from grpojax.chat.messages import is_trained, own_fields
from grpojax.chat.renderer import Renderer
from grpojax.chat.template import Rendered
from grpojax.chat.tokenizer import Places, Tokenizer
from grpojax.config.schema import Config
from grpojax.errors import Refusal
from grpojax.model_input import Media
from grpojax.types import Branch, Episode, Messages, Prompt, Row, Transcript

log = logging.getLogger(__name__)


class _Written(NamedTuple):
    """The shielded text after a prompt, and where the trained turns lie in it when expanded.

    It `is_plain` if every turn is trained and closed as a last one, and no token is spelled.
    """

    text: str
    spans: list[tuple[int, int]]
    is_plain: bool


class _Whole(NamedTuple):
    """A row's expanded text, of which so many characters are `asked`."""

    text: Rendered
    asked: int
    media: Sequence[Media]


class Shown(NamedTuple):
    """A row's answers, or none if one is too long."""

    episodes: tuple[Episode, ...] = ()
    is_plain: bool = True


class Demonstrations:
    """Takes rows from `data.conversations.split`, whose `completion` is a list of messages.

    The `limit` on the tokens after a prompt is the model's `positions`, if these are given, and
    else `rollout.max_new_tokens`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        renderer: Renderer,
        config: Config,
        vocabulary: int,
        positions: int | None = None,
    ) -> None:
        self._tokenizer, self._renderer, self._vocabulary = tokenizer, renderer, vocabulary
        self.limit = positions or config.rollout.max_new_tokens
        self._overlong = config.data.overlong
        self._limit_name = "the model's context" if positions else "rollout.max_new_tokens"

    def described(self) -> list[Any]:
        """List what the answers' tokens rest on, apart from the row and the tokenizer."""
        return [type(self).__name__, self.limit, self._vocabulary, sorted(self._renderer.stop_ids)]

    def completion(self, prompt: Prompt) -> Episode | None:
        """Give the one answer in a row's `completion`. None if too long."""
        return next(iter(Demonstrations.shown(self, [prompt])[0].episodes), None)

    def check_lengths(self, overlong: Sequence[Row], total: int, key: str) -> None:
        """Refuse or count the rows that are too long, among so many. None is ever cut."""
        if overlong and (self._overlong == "error" or len(overlong) == total):
            raise Refusal(
                f"{overlong[0].origin}: more than {self.limit} tokens follow the prompt, which "
                f"is {self._limit_name}. {len(overlong)} of {total} rows are too "
                "long. Raise the limit, or set data.overlong=drop."
            )
        if overlong:
            log.warning("%s: dropped %d rows over %s.", key, len(overlong), self._limit_name)

    def shown(self, prompts: Sequence[Prompt]) -> list[Shown]:
        """Give all that follows each prompt, with the trained tokens marked."""
        written = [self._written(prompt.row) for prompt in prompts]
        wholes = list(map(self._whole, prompts, written))
        encoded = self._tokenizer.with_places([whole.text for whole in wholes if whole])
        return [
            Shown(self._episodes(prompt, own, whole, *next(encoded)) if whole else (), own.is_plain)
            for prompt, own, whole in zip(prompts, written, wholes, strict=True)
        ]

    def _check_vocabulary(self, row: Row, ids: np.ndarray) -> None:
        if ids.max() >= self._vocabulary:
            raise Refusal(f"{row.origin}: token {ids.max()} is past the model's vocabulary.")

    def _whole(self, prompt: Prompt, written: _Written) -> _Whole | None:
        row, asked = prompt.row, self._tokenizer.template.render(prompt.row)
        expanded = partial(self._tokenizer.vision.expanded, pictures=row.pictures)
        try:
            text, media = expanded(asked.text + written.text)
        except ValueError as problem:
            raise Refusal(f"{row.origin}: {problem}") from None
        if self._tokenizer.is_far_too_long(text, len(prompt.ids) + self.limit):
            return None
        return _Whole(Rendered(text, asked.has_frame), len(expanded(asked.text)[0]), media)

    def _episodes(
        self, prompt: Prompt, written: _Written, whole: _Whole, ids: np.ndarray, places: Places
    ) -> tuple[Episode, ...]:
        def ending_by(place: int) -> int:
            return bisect_right(places, whole.asked + place, key=itemgetter(1))

        is_own = np.zeros(len(ids), bool)
        for start, stop in written.spans:
            begun = bisect_left(places, whole.asked + stop, key=itemgetter(0))
            is_own[ending_by(start) : begun] = True
        first, end = max(ending_by(0), 1), len(ids) - int(is_own[::-1].argmax())
        if end - first > self.limit:
            return ()
        self._check_vocabulary(prompt.row, ids)
        tokens = self._tokenizer.with_media(ids, whole.media).before(end)
        branch = Branch.split(tokens, first, is_own[first:end])
        episode = Episode(
            (branch,),
            text=unshielded(written.text),
            transcript=Transcript(prompt.row.columns["completion"]),
            prompt=replace(prompt, ids=branch.prompt.ids),
        )
        return (episode,)

    def _written(self, row: Row) -> _Written:
        messages = row.columns["completion"]
        try:
            if any(
                x.mark in m["content"] for x in row.pictures for m in filter(is_trained, messages)
            ):
                raise ValueError("an answer has an image, and a model writes only text.")
            is_chat = self._tokenizer.template.is_chat(row)
            written = self._conversation(row, messages) if is_chat else self._continuation(messages)
            written.text.encode()
        except ValueError as problem:
            raise Refusal(f"{row.origin}: {problem}") from None
        return written._replace(is_plain=written.is_plain and SHIELD not in written.text)

    def _conversation(self, row: Row, messages: Messages) -> _Written:
        renderer, text, spans, is_plain = self._renderer, "", [], True
        turns = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        for number, following in zip_longest(turns, turns[1:]):
            turn, closing, reply = renderer.turn(row, messages[: number + 1]), "", ""
            if following:
                closing, reply = renderer.between(row, messages[:following])
            if not turn.endswith(closing):  # OLMo's template ends only the last turn with EOS.
                turn, is_plain = renderer.turn(row, messages[: number + 1], closing), False
            if is_trained(messages[number]):
                start = len(self._tokenizer.vision.expanded(text, row.pictures)[0])
                spans.append((start, start + len(turn)))
            else:
                is_plain = False
            text += turn + reply
        return _Written(text, spans, is_plain)

    def _continuation(self, messages: Messages) -> _Written:
        """Without a template, the row may write the token that ends its text."""
        [message, *others] = messages
        if others or message.keys() & {"tool_calls", "reasoning_content"} or own_fields(message):
            raise ValueError("a completion that is more than one text needs a chat template.")
        content, end = message["content"], self._renderer.end_of_text()
        for closing in self._renderer.closings:
            if content.rstrip().endswith(closing):
                content, end = content.rstrip().removesuffix(closing), closing
                break
        text = self._tokenizer.template.control.shield_answer(content) + end
        return _Written(text, [(0, len(text))], is_plain=True)
