"""Prompts and an environment's replies to token ids, and token ids back to text."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import date
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from grpojax.chat import dialects
from grpojax.chat.control import SHIELD, unshielded
from grpojax.chat.schemas import Schema
from grpojax.chat.template import ASKED, MARK, Rendered, Template
from grpojax.chat.vision import BLIND, Vision, placed
from grpojax.config.sections import DataConfig
from grpojax.errors import Refusal
from grpojax.model_input import Media, ModelInput
from grpojax.runtime.masking import masked
from grpojax.runtime.pictures import Picture
from grpojax.runtime.plain_data import file_digests
from grpojax.runtime.text import decode
from grpojax.runtime.views import View, joined
from grpojax.types import Prompt, Row, as_messages

Places = Sequence[tuple[int, int]]
_CHARACTERS_AT_ONCE = 2**18  # Tokenizing takes some 200 bytes of memory for each.
_CHARACTERS_AN_IMAGE = 2**13
_FAR_TOO_LONG = 2**62
log = logging.getLogger(__name__)


class Tokenizer:
    """A model's tokenizer and chat template. The template takes `day` for today.

    `own_template` replaces the model's. By default it is read from any `data.chat_template`.
    `inner` is transformers' tokenizer, and `vision` writes out images. `all_tools` describes
    whatever `tools_of` may give.
    """

    def __init__(
        self,
        folder: Path,
        data: DataConfig,
        day: date,
        own_template: str | None = None,
        tools_of: Callable[[Row], list[Schema]] = lambda row: [],
        vision: Vision = BLIND,
        all_tools: Any = None,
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
            self.inner: Any = PreTrainedTokenizerFast.from_pretrained(folder)
        except Exception as error:
            raise Refusal(f"The tokenizer in {folder} cannot be loaded: {error}") from None
        finally:
            transformers_logging.set_verbosity(verbosity)
        self.own_template = own_template or _read_template(data)
        self.inner.chat_template = self.own_template or self.inner.chat_template
        self._data, self.vision, self._folder, self._all_tools = data, vision, folder, all_tools
        self.template = Template(self.inner, data, day, tools_of, vision=vision)
        backend = self.inner.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        # Of the tokens that it puts around a text, those at the end would end a prompt's document.
        framed = backend.encode("a")
        pairs = zip(framed.ids, framed.sequence_ids, strict=True)
        self._first_ids = [token for token, _ in takewhile(lambda pair: pair[1] is None, pairs)]

    def stop_ids(self) -> set[int]:
        """Find the EOS token, and the special tokens that end an assistant's turn."""
        stops = {self.inner.eos_token_id} - {None}
        if dialects.HARMONY in (tokens := self.template.control.tokens):
            return stops | {tokens[end] for end in dialects.HARMONY_ENDS if end in tokens}
        if not self.inner.chat_template:
            return stops
        added, answered = self.inner.added_tokens_decoder, [*ASKED, *as_messages(MARK, "assistant")]
        for turns in (answered, [*answered, *ASKED]):  # OLMo's ends a last turn in its own way.
            try:
                closing = self.template.apply(turns, asks=False).partition(MARK)[2]
            except Exception:  # A template may need arguments that only real rows bring.
                break
            first = self.encode(closing.strip())[:1]
            if not (first and first[0] in added and added[first[0]].special):
                break
            stops.add(first[0])
        return stops

    def encode(self, text: str) -> list[int]:
        """Encode shielded text that follows other text."""
        return self._ids([text])[0]

    def input(self, text: str, pictures: Iterable[Picture]) -> ModelInput:
        """Encode shielded text with these pictures' marks, or raise ValueError."""
        text, media = self.vision.expanded(text, pictures)
        return self.with_media(np.array(self.encode(text), np.int32), media)

    def with_media(self, ids: np.ndarray, media: Sequence[Media]) -> ModelInput:
        """Join the ids of an expanded text with its images, or raise ValueError."""
        if not media:
            return ModelInput(ids)
        return ModelInput(ids, placed(media, ids, self.encode(self.vision.token)[0]))

    def _prompt(self, row: Row, text: str, tokens: list[int], index: int = 0) -> Prompt:
        ids = np.array(tokens, np.int32)
        try:
            media = self.with_media(ids, self.vision.expanded(text, row.pictures)[1]).media
        except ValueError as problem:
            raise Refusal(f"{row.origin}: {problem}") from None
        return Prompt(row, unshielded(text), ids, index, media)

    def with_places(self, texts: Sequence[Rendered]) -> Iterator[tuple[np.ndarray, Places]]:
        """Encode texts that begin with a prompt. Also give the tokens' starts and ends, sorted."""
        encodings = self._encodings([one.text for one in texts], "encode_batch")
        for first, found in zip(map(self._start, texts), encodings, strict=True):
            places = View(found.token_to_chars, range(len(found)))  # Only a few are ever read.
            yield np.array(first + found.ids, np.int32), joined([(0, 0)] * len(first), places)

    def extended(self, prompt: Prompt, opening: str, pictures: Iterable[Picture] = ()) -> Prompt:
        """Append an environment's text, with any `pictures`, to the last message of a prompt."""
        if not opening:
            return prompt
        turns, limit = prompt.row.messages, self._data.max_prompt_tokens
        opening = opening.encode(errors="replace").decode()
        last = {**turns[-1], "content": turns[-1].get("content", "") + opening}
        shown = *prompt.row.pictures, *(one for one in pictures if one.mark in opening)
        row = replace(prompt.row, prompt=[*turns[:-1], last], pictures=shown)
        [ids] = self._encode([(row, rendered := self.template.render(row))])
        if ids is None or len(ids) > limit:
            raise Refusal(
                f"With the environment's text, the prompt of {row.origin} has more than {limit} "
                "tokens, which is data.max_prompt_tokens."
            )
        return self._prompt(row, rendered.text, ids, prompt.index)

    def decode(self, ids: Sequence[np.ndarray]) -> list[str]:
        """Turn completions into text. Special tokens, and ids past the vocabulary, give none.

        Thinking stands in `<think>`, however the model marks it.
        """
        control = self.template.control
        if not control.tokens.keys().isdisjoint(dialects.RESPELLED):
            texts = (
                dialects.with_think_tags(control.decode(x.tolist()), control.tokens) for x in ids
            )
            return [unshielded(control.without_unseen(text)) for text in texts]
        unseen = list(control.unseen)
        seen = [one[~np.isin(one, unseen)].tolist() for one in ids]
        return list(self.inner.backend_tokenizer.decode_batch(seen, skip_special_tokens=False))

    def described(self) -> list[Any]:
        """List all that a row's tokens rest on, apart from the row."""
        files = [*self._folder.glob("*token*.json"), *self._folder.glob("*config.json")]
        settings = self._data.model_dump(exclude={"train", "validation", "shuffle", "overlong"})
        day = self.template.reads("strftime_now") and self.template.day
        texts = repr([settings, self.template.source, self._all_tools, self.vision.refusal])
        return [file_digests(sorted(files)), day, texts, masked(texts)]

    def prompts(self, rows: Sequence[Row], key: str) -> list[Prompt]:
        """Render and tokenize a few rows, and refuse or drop those that are too long."""
        found = list(self.fitting(rows))
        self.check_lengths(rows, np.array([length for length, _ in found]), key)
        return [prompt for _, prompt in found if prompt]

    def fitting(self, rows: Sequence[Row]) -> Iterator[tuple[int, Prompt | None]]:
        """Yield each row's length in tokens, and its prompt unless that is too long."""
        for batch in self._batches(rows):
            for (row, rendered), ids in zip(batch, self._encode(batch), strict=True):
                if ids is None or len(ids) > self._data.max_prompt_tokens:
                    yield len(ids) if ids else _FAR_TOO_LONG, None
                    continue
                if not ids:
                    raise Refusal(f"{row.origin}: the prompt has no tokens.")
                self.template.check(row, rendered.text)
                yield len(ids), self._prompt(row, rendered.text, ids)

    def check_lengths(self, rows: Sequence[Row], lengths: np.ndarray, key: str) -> np.ndarray:
        """Refuse or count the rows whose `fitting` lengths are too long. Mark the others."""
        limit = self._data.max_prompt_tokens
        overlong = np.flatnonzero(lengths > limit)
        if len(overlong) and (self._data.overlong == "error" or len(overlong) == len(rows)):
            first, most = lengths[overlong[0]], lengths.max()
            tokens = first if first < _FAR_TOO_LONG else f"far over {limit}"
            longest = f"; the longest has {most}" if most < _FAR_TOO_LONG else ""
            raise Refusal(
                f"{rows[overlong[0]].origin}: the prompt has {tokens} tokens, and "
                f"data.max_prompt_tokens is {limit}. {len(overlong)} of {len(rows)} rows are too "
                f"long{longest}. Raise the limit, or set data.overlong=drop."
            )
        if len(overlong):
            log.warning("%s: dropped %d rows over data.max_prompt_tokens.", key, len(overlong))
        return lengths <= limit

    def _batches(self, rows: Sequence[Row]) -> Iterator[list[tuple[Row, Rendered]]]:
        batch, size = [], 0
        for row in rows:
            rendered = self.template.render(row)
            try:
                size += len(rendered.text.encode()) + _CHARACTERS_AN_IMAGE * len(row.pictures)
            except UnicodeEncodeError:
                raise Refusal(f"{row.origin}: the prompt holds half of a surrogate pair.") from None
            batch.append((row, rendered))
            if size > _CHARACTERS_AT_ONCE:
                yield batch
                batch, size = [], 0
        yield batch

    def _encode(self, batch: Sequence[tuple[Row, Rendered]]) -> list[list[int] | None]:
        """Give each prompt's ids, or None where its beginning alone is far too long."""
        limit, prompts = self._data.max_prompt_tokens, []
        for row, rendered in batch:
            try:
                text, _ = self.vision.expanded(rendered.text, row.pictures)
            except ValueError as problem:
                raise Refusal(f"{row.origin}: {problem}") from None
            prompts.append(Rendered(text, rendered.has_frame))
        wanted = [n for n, one in enumerate(prompts) if not self.is_far_too_long(one.text, limit)]
        ids = dict(zip(wanted, self._ids([prompts[n].text for n in wanted]), strict=True))
        return [self._start(one) + ids[n] if n in ids else None for n, one in enumerate(prompts)]

    def _start(self, rendered: Rendered) -> list[int]:
        return [] if rendered.has_frame else self._first_ids

    def is_far_too_long(self, text: str, limit: int) -> bool:
        """Tell whether a text's beginning alone passes the limit, without encoding the rest."""
        # A cut changes only the few tokens before it.
        size, enough = 2**16, limit + 256
        while size < len(text):
            if len(self._ids([text[:size]])[0]) > enough:
                return True
            size *= 4
        return False

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return [one.ids for one in self._encodings(texts, "encode_batch_fast")]

    def _encodings(self, texts: list[str], method: str) -> list[Any]:
        found: dict[str, Any] = {}
        for has_shields in (False, True):
            if alike := [text for text in texts if (SHIELD in text) == has_shields]:
                encode = getattr(self.template.control.encoder(alike[0]), method)
                found.update(zip(alike, encode(alike, add_special_tokens=False), strict=True))
        return [found[text] for text in texts]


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
