"""Rows for supervised training, as the token ids of the episodes that they show.

A conversation is put together turn by turn, as sampling would build it: each assistant's message as
the template writes a last one, and from its closing token on what an environment's reply would add.
Earlier thinking therefore stays, and the template needs no markers.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from grpojax.chat.control import SHIELD, unshielded
from grpojax.chat.messages import is_trained, own_fields
from grpojax.chat.renderer import Renderer
from grpojax.chat.template import Rendered
from grpojax.chat.tokenizer import Tokenizer
from grpojax.config.schema import Config
from grpojax.errors import Refusal
from grpojax.types import Branch, Episode, Messages, Prompt, Row, Transcript

log = logging.getLogger(__name__)


class _Written(NamedTuple):
    """The shielded text after a prompt, and where the trained turns lie in it when expanded.

    It `is_plain` if every turn is trained and closed as a last one, and no token is spelled.
    """

    text: str
    spans: list[tuple[int, int]]
    is_plain: bool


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
        self.limit, self._overlong = (
            positions or config.rollout.max_new_tokens,
            config.data.overlong,
        )
        self._limit_name = "the model's context" if positions else "rollout.max_new_tokens"

    def described(self) -> list[Any]:
        """List what the answers' tokens rest on, apart from the row and the tokenizer."""
        return [type(self).__name__, self.limit, self._vocabulary, sorted(self._renderer.stop_ids)]

    def completion(self, prompt: Prompt) -> Episode | None:
        """Give all that follows a prompt, with the trained tokens marked. None if too long."""
        return self._encoded(prompt, self._written(prompt.row))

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

    def shown(self, prompt: Prompt) -> tuple[tuple[Episode, ...], bool]:
        """Give a row's answers, or none if one is too long, and whether it is plain."""
        one = self._encoded(prompt, written := self._written(prompt.row))
        return (one,) if one else (), written.is_plain

    def _check_vocabulary(self, row: Row, ids: np.ndarray) -> None:
        if ids.max() >= self._vocabulary:
            raise Refusal(f"{row.origin}: token {ids.max()} is past the model's vocabulary.")

    def _encoded(self, prompt: Prompt, written: _Written) -> Episode | None:
        row, asked = prompt.row, self._tokenizer.template.render(prompt.row)
        expanded = partial(self._tokenizer.vision.expanded, pictures=row.pictures)
        try:
            text, media = expanded(asked.text + written.text)
        except ValueError as problem:
            raise Refusal(f"{row.origin}: {problem}") from None
        whole = Rendered(text, asked.has_frame)
        if self._tokenizer.is_far_too_long(whole.text, len(prompt.ids) + self.limit):
            return None
        ids, places = self._tokenizer.with_places(whole)
        starts, ends = places - len(expanded(asked.text)[0])
        is_own = np.any([(starts < end) & (ends > start) for start, end in written.spans], axis=0)
        first, end = max((ends > 0).argmax(), 1), len(ids) - is_own[::-1].argmax()
        if end - first > self.limit:
            return None
        self._check_vocabulary(row, ids)
        tokens = self._tokenizer.with_media(ids, media).before(end)
        branch = Branch.split(tokens, first, is_own[first:end])
        return Episode(
            (branch,),
            text=unshielded(written.text),
            transcript=Transcript(row.columns["completion"]),
            prompt=replace(prompt, ids=branch.prompt.ids),
        )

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
