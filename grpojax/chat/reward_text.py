"""A prompt and its completion as a reward model's token ids, as TRL's `GRPOTrainer` makes them."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from pathlib import Path

import numpy as np

from grpojax.chat.media import refuse_images
from grpojax.chat.template import Template
from grpojax.chat.tokenizer import Tokenizer
from grpojax.config.sections import DataConfig
from grpojax.errors import Refusal
from grpojax.models.folder import read_config
from grpojax.models.spec import text_config
from grpojax.runtime.masking import masked
from grpojax.types import Episode, Messages, Row, conversation


class RewardText:
    """The reward model's own tokenizer and template. `policy` says how a row was shown.

    A model that `learns` to be one has the run's template, and the padding that its export will.
    """

    def __init__(
        self,
        folder: Path,
        data: DataConfig,
        day: date,
        policy: Template | None,
        learns: Tokenizer | None = None,
    ) -> None:
        self._tokenizer = learns or Tokenizer(folder, DataConfig(train=None), day)
        inner, self._data, self._policy = self._tokenizer.inner, data, policy
        own = self._tokenizer.template
        read = {name: value for name, value in data.template_args.items() if own.reads(name)}
        read.pop("chat_template", None)
        settings = DataConfig(train=None, template_args=read)
        self._template = Template(inner, settings, day)
        self._with_calls_as_text = Template(inner, settings, day, calls_as_text=True)
        stated = text_config(read_config(folder)).get("pad_token_id")
        self._padding = padding_of(learns) if learns else stated

    def ids(self, row: Row, episode: Episode) -> np.ndarray:
        """Encode up to the scored token. As in transformers, the last but for its padding."""
        refuse_images("a reward model", row, episode)
        ids = np.array(self._tokenizer.encode(self._text(row, episode)), np.int32)
        if not len(ids):
            raise Refusal(f"{row.origin}: the prompt and the completion have no tokens.")
        return ids[: np.flatnonzero(ids != self._padding).max(initial=0) + 1]

    def _text(self, row: Row, episode: Episode) -> str:
        has_template = bool(self._tokenizer.inner.chat_template)
        if isinstance(row.prompt, str) and not episode.transcript:
            was_chat = self._policy.is_chat(row) if self._policy else self._data.chat
            if not (was_chat and has_template):
                control = self._template.control
                prompt: str = control.shield(row.prompt) if was_chat else masked(row.prompt)
                return prompt + control.shield_answer(episode.text)
        if not has_template:
            raise Refusal(
                f"{row.origin} holds messages, but the reward model has no chat template."
            )
        asked, answered = conversation(row, episode, self._data.system_prompt)
        try:
            return self._rendered([*asked, *answered])
        except Exception as error:
            raise Refusal(f"{row.origin}: the reward model's template failed: {error}") from None

    def _rendered(self, messages: Messages) -> str:
        """Many templates leave calls out. Llama's takes one at most, and no text beside it."""
        with suppress(Exception):
            text = self._template.apply(messages, asks=False)
            self._template.check_shown([one for one in messages if "tool_calls" in one], text)
            return text
        return self._with_calls_as_text.apply(messages, asks=False)


def padding_of(tokenizer: Tokenizer) -> int | None:
    """Give the token with which TRL would pad, and which a trained reward model so never reads."""
    padding: int | None = tokenizer.inner.pad_token_id
    return tokenizer.inner.eos_token_id if padding is None else padding


def common_length(texts: Sequence[np.ndarray]) -> int:
    """Count the tokens with which all the texts begin."""
    starts_NT = np.stack([ids[: min(map(len, texts))] for ids in texts])
    return int(np.cumprod((starts_NT == starts_NT[0]).all(axis=0)).sum())
