"""Prompts and an environment's replies to token ids, and token ids back to text."""

import logging
from collections.abc import Iterator, Sequence
from datetime import date
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from grpojax.config.sections import DataConfig
from grpojax.environments.prompts import Prompts
from grpojax.environments.template import Rendered, Template
from grpojax.errors import Refusal
from grpojax.samples import Messages, Row
from grpojax.text import decode

_CHARACTERS_AT_ONCE = 2**18  # Tokenizing takes some 200 bytes of memory for each.
log = logging.getLogger(__name__)


class Tokenizer:
    """A model's tokenizer and chat template. The template takes `day` for today.

    `own_template` replaces the model's. By default it is read from any `data.chat_template`.
    """

    def __init__(
        self, folder: Path, data: DataConfig, day: date, own_template: str | None = None
    ) -> None:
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
        self.own_template = own_template or _read_template(data)
        self._inner.chat_template = self.own_template or self._inner.chat_template
        self._data, self.template = data, Template(self._inner, data, day)

    def stop_ids(self) -> set[int]:
        """Find the EOS token, and the special token that ends an assistant's turn."""
        stops = {self._inner.eos_token_id} - {None}
        if self._inner.chat_template:
            try:
                closing = self.template.after_a_turn([])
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
        ids = self._inner.encode(self.template.after_a_turn(messages), add_special_tokens=False)
        return np.array(ids[ids[:1] == [last_token] :], np.int32)

    def decode(self, ids: Sequence[np.ndarray]) -> list[str]:
        """Turn completions into text. Special tokens, and ids past the vocabulary, give none."""
        backend = self._inner.backend_tokenizer
        return list(backend.decode_batch([one.tolist() for one in ids], skip_special_tokens=True))

    def prompts(self, rows: Sequence[Row], key: str) -> Prompts:
        """Render and tokenize rows, and refuse or drop those that are too long."""
        limit, kept, blocks = self._data.max_prompt_tokens, [], []
        overlong: list[tuple[Row, int | None]] = []
        for batch in self._batches(rows):
            fitting = []
            for (row, rendered), ids in zip(
                batch, self._encode([r for _, r in batch]), strict=True
            ):
                if ids is None or len(ids) > limit:
                    overlong.append((row, len(ids) if ids else None))
                    continue
                if not ids:
                    raise Refusal(f"{row.origin}: the prompt has no tokens.")
                self.template.check(row, rendered.text)
                kept.append(row)
                fitting.append(ids)
            blocks.append((np.fromiter(chain(*fitting), np.int32), list(map(len, fitting))))
        if overlong and (self._data.overlong == "error" or not kept):
            (first, tokens), counts = overlong[0], [count for _, count in overlong]
            longest = f"; the longest has {max(filter(None, counts))}" if all(counts) else ""
            raise Refusal(
                f"{first.origin}: the prompt has {tokens or f'far over {limit}'} tokens, and "
                f"data.max_prompt_tokens is {limit}. {len(overlong)} of {len(rows)} rows are too "
                f"long{longest}. Raise the limit, or set data.overlong=drop."
            )
        if overlong:
            log.warning("%s: dropped %d rows over data.max_prompt_tokens.", key, len(overlong))
        return Prompts(kept, blocks, lambda row: self.template.render(row).text)

    def _batches(self, rows: Sequence[Row]) -> Iterator[list[tuple[Row, Rendered]]]:
        batch, size = [], 0
        for row in rows:
            rendered = self.template.render(row)
            try:
                size += len(rendered.text.encode())
            except UnicodeEncodeError:
                raise Refusal(f"{row.origin}: the prompt holds half of a surrogate pair.") from None
            batch.append((row, rendered))
            if size > _CHARACTERS_AT_ONCE:
                yield batch
                batch, size = [], 0
        yield batch

    def _encode(self, prompts: Sequence[Rendered]) -> list[list[int] | None]:
        """Give each prompt's ids, or None where its beginning alone is far too long."""
        ids: dict[int, list[int]] = {}
        wanted = [n for n, prompt in enumerate(prompts) if not self._is_far_too_long(prompt.text)]
        for has_frame in (True, False):
            if chosen := [n for n in wanted if prompts[n].has_frame == has_frame]:
                encoded = self._ids([prompts[n].text for n in chosen], not has_frame)
                ids.update(zip(chosen, encoded, strict=True))
        return [ids.get(n) for n in range(len(prompts))]

    def _is_far_too_long(self, text: str) -> bool:
        # A cut changes only the few tokens before it.
        size, enough = 2**16, self._data.max_prompt_tokens + 256
        while size < len(text):
            if len(self._ids([text[:size]], False)[0]) > enough:
                return True
            size *= 4
        return False

    def _ids(self, texts: list[str], with_special_tokens: bool) -> list[list[int]]:
        options = {"return_attention_mask": False, "verbose": False}
        return list(self._inner(texts, add_special_tokens=with_special_tokens, **options).input_ids)


def _read_template(data: DataConfig) -> str | None:
    if not (path := data.chat_template):
        return None
    try:
        text = decode(Path(path).read_bytes(), path)
    except OSError as error:
        raise Refusal(
            f"data.chat_template must name a Jinja file, and {path:.200} cannot be read: "
            f"{error.strerror}."
        ) from None
    if "messages" not in text:
        raise Refusal(f"data.chat_template: {path} never reads `messages`, which hold the prompt.")
    return text
