"""Rows for supervised training, as the token ids of the episodes that they show.

A conversation is put together turn by turn, as sampling would build it: each assistant's message as
the template writes a last one, and between them what an environment's reply would add. Earlier
thinking therefore stays, and the template needs no markers.
"""

import logging
from collections.abc import Sequence

import numpy as np

from grpojax.config.schema import Config
from grpojax.environments.dialogue import Dialogue
from grpojax.environments.tokenizer import Tokenizer
from grpojax.errors import Refusal
from grpojax.samples import Completion, Prompt, Row, Transcript

log = logging.getLogger(__name__)


class Demonstrations:
    """Takes rows from `data.conversations.split`, whose `completion` is a list of messages."""

    def __init__(
        self, tokenizer: Tokenizer, dialogue: Dialogue, config: Config, vocabulary: int
    ) -> None:
        self._tokenizer, self._dialogue, self._vocabulary = tokenizer, dialogue, vocabulary
        self._limit, self._overlong = config.rollout.max_new_tokens, config.data.overlong

    def completion(self, prompt: Prompt) -> Completion | None:
        """Give all that follows a prompt, with the assistant's tokens marked. None if too long."""
        row = prompt.row
        try:
            text, spans = self._text(row, prompt.text)
            text.encode()
        except ValueError as problem:
            raise Refusal(f"{row.origin}: {problem}") from None
        if self._tokenizer.is_far_too_long(text, len(prompt.ids) + self._limit):
            return None
        ids, (starts, ends) = self._tokenizer.with_places(row, text)
        is_own = np.any([(starts < end) & (ends > start) for start, end in spans], axis=0)
        first, end = max(is_own.argmax(), 1), len(ids) - is_own[::-1].argmax()
        if end - first > self._limit:
            return None
        if ids.max() >= self._vocabulary:
            raise Refusal(f"{row.origin}: token {ids.max()} is past the model's vocabulary.")
        return Completion(
            ids[first:end],
            np.zeros(end - first, np.float32),
            is_own[first:end],
            "stop",
            0,
            0,
            text[len(prompt.text) :],
            transcript=Transcript(row.columns["completion"]),
            prompt=Prompt(row, prompt.text, ids[:first], prompt.index),
        )

    def fitting(self, prompts: Sequence[Prompt], key: str) -> list[Row]:
        """Check every row, and refuse or drop those that are too long. None is ever cut."""
        rows: dict[bool, list[Row]] = {True: [], False: []}
        for prompt in prompts:
            rows[bool(self.completion(prompt))].append(prompt.row)
        if rows[False] and (self._overlong == "error" or not rows[True]):
            raise Refusal(
                f"{rows[False][0].origin}: more than {self._limit} tokens follow the prompt, which "
                f"is rollout.max_new_tokens. {len(rows[False])} of {len(prompts)} rows are too "
                "long. Raise the limit, or set data.overlong=drop."
            )
        if rows[False]:
            log.warning("%s: dropped %d rows over rollout.max_new_tokens.", key, len(rows[False]))
        return rows[True]

    def _text(self, row: Row, text: str) -> tuple[str, list[tuple[int, int]]]:
        """Give the whole text, and where the assistant's turns lie in it."""
        messages, dialogue, spans = row.columns["completion"], self._dialogue, []
        if text is row.prompt:  # It is not in a chat template.
            if len(messages) > 1 or "tool_calls" in messages[0]:
                raise ValueError("a completion of several messages or calls needs a chat template.")
            whole = text + messages[0]["content"].removesuffix(end := dialogue.end_of_text()) + end
            return whole, [(len(text), len(whole))]
        for number, message in enumerate(messages):
            if message["role"] == "assistant":
                text += dialogue.between(row, messages[:number])[1] if number else ""
                start, text = len(text), text + dialogue.turn(row, messages[: number + 1])
                spans.append((start, len(text)))
        return text, spans
