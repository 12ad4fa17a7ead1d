"""Prompts and an environment's replies to token ids, and token ids back to text."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from grpojax.config.sections import DataConfig
from grpojax.errors import Refusal
from grpojax.samples import Messages, Prompt, Row

_ROWS_AT_ONCE = 1024
log = logging.getLogger(__name__)


class Tokenizer:
    """A model's tokenizer and chat template."""

    def __init__(self, folder: Path) -> None:
        # AutoTokenizer would import torch wherever it is installed.
        from transformers import PreTrainedTokenizerFast
        from transformers.utils import logging as transformers_logging

        if not (folder / "tokenizer.json").is_file():
            raise Refusal(
                f"{folder} has no tokenizer.json. Load the tokenizer with transformers' "
                "AutoTokenizer and write it there with save_pretrained."
            )
        verbosity = transformers_logging.get_verbosity()
        transformers_logging.set_verbosity_error()
        try:
            self._inner: Any = PreTrainedTokenizerFast.from_pretrained(folder)
        except Exception as error:
            raise Refusal(f"The tokenizer in {folder} cannot be loaded: {error}") from None
        finally:
            transformers_logging.set_verbosity(verbosity)

    def stop_ids(self) -> set[int]:
        """Find the EOS token, and the special token that ends an assistant's turn."""
        stops = {self._inner.eos_token_id} - {None}
        if self._inner.chat_template:
            try:
                closing = self._after_a_turn([])
            except Exception:  # A template may need arguments that only real rows bring.
                return stops
            added = self._inner.added_tokens_decoder
            first = self._inner.encode(closing.strip(), add_special_tokens=False)[:1]
            stops |= {token for token in first if token in added and added[token].special}
        return stops

    def reply(self, messages: Messages, last_token: int) -> np.ndarray:
        """Encode what the template writes from the end of the model's turn up to its next.

        If the model has sampled the turn's closing token as its `last_token`, that is not repeated.
        """
        ids = self._inner.encode(self._after_a_turn(messages), add_special_tokens=False)
        return np.array(ids[ids[:1] == [last_token] :], np.int32)

    def decode(self, ids: Sequence[np.ndarray]) -> list[str]:
        """Turn completions into text. Special tokens, and ids past the vocabulary, give none."""
        backend = self._inner.backend_tokenizer
        return list(backend.decode_batch([one.tolist() for one in ids], skip_special_tokens=True))

    def prompts(self, rows: Sequence[Row], data: DataConfig, key: str) -> list[Prompt]:
        """Render and tokenize rows, and refuse or drop those that are too long."""
        prompts = []
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            prompts += self._tokenize(rows[start : start + _ROWS_AT_ONCE], data)
        fitting = [prompt for prompt in prompts if len(prompt.ids) <= data.max_prompt_tokens]
        if overlong := [prompt for prompt in prompts if len(prompt.ids) > data.max_prompt_tokens]:
            if data.overlong == "error" or not fitting:
                raise Refusal(
                    f"{overlong[0].row.origin}: the prompt has {len(overlong[0].ids)} tokens, and "
                    f"data.max_prompt_tokens is {data.max_prompt_tokens}. {len(overlong)} of "
                    f"{len(rows)} rows are too long; the longest has "
                    f"{max(len(prompt.ids) for prompt in overlong)}. Raise the limit, or set "
                    "data.overlong=drop."
                )
            log.warning("%s: dropped %d rows over data.max_prompt_tokens.", key, len(overlong))
        return fitting

    def _after_a_turn(self, messages: Messages) -> str:
        turns = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": "\0"},
            *messages,
        ]
        text: str = self._inner.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=bool(messages)
        )
        return text.partition("\0")[2]

    def _tokenize(self, rows: Sequence[Row], data: DataConfig) -> list[Prompt]:
        texts, templated = zip(*(self._render(row, data) for row in rows), strict=True)
        ids: dict[int, list[int]] = {}
        for is_chat in set(templated):
            # A template writes its own BOS; plain text gets the tokenizer's.
            chosen = [index for index, kind in enumerate(templated) if kind == is_chat]
            encoded = self._inner(
                [texts[index] for index in chosen], add_special_tokens=not is_chat, verbose=False
            )
            ids.update(zip(chosen, encoded["input_ids"], strict=True))
        if empty := [rows[index] for index in ids if not ids[index]]:
            raise Refusal(f"{empty[0].origin}: the prompt has no tokens.")
        return [
            Prompt(row, texts[index], np.array(ids[index], np.int32))
            for index, row in enumerate(rows)
        ]

    def _render(self, row: Row, data: DataConfig) -> tuple[str, bool]:
        """Give a row's text, and whether the chat template made it."""
        if isinstance(row.prompt, str) and not (data.chat and self._inner.chat_template):
            if data.system_prompt:
                raise Refusal(
                    "data.system_prompt needs data.chat and a model with a chat template."
                )
            text, is_chat = row.prompt, False
        elif isinstance(row.prompt, str):
            text, is_chat = self._chat([{"role": "user", "content": row.prompt}], row, data), True
        else:
            text, is_chat = self._chat(row.prompt, row, data), True
        try:
            text.encode()
        except UnicodeEncodeError:
            raise Refusal(f"{row.origin}: the prompt holds half of a surrogate pair.") from None
        return text, is_chat

    def _chat(self, turns: Messages, row: Row, data: DataConfig) -> str:
        if not self._inner.chat_template:
            raise Refusal(f"{row.origin} holds messages, but the model has no chat template.")
        continues = turns[-1]["role"] == "assistant"
        if continues and not data.prefill:
            raise Refusal(
                f"{row.origin}: the last message is the assistant's, and may be the answer. "
                "Remove it, or set data.prefill=true to continue it."
            )
        if data.system_prompt and turns[0]["role"] != "system":
            turns = [{"role": "system", "content": data.system_prompt}, *turns]
        try:
            text: str = self._inner.apply_chat_template(
                turns,
                tokenize=False,
                add_generation_prompt=not continues,
                continue_final_message=continues,
                **data.template_args,
            )
        except Exception as error:
            raise Refusal(f"{row.origin}: the chat template failed: {error}") from None
        return text
