"""Rows of preferences, as two episodes that share the very same prompt's tokens."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from grpojax.chat.demonstrations import Demonstrations, Shown
from grpojax.chat.reward_text import RewardText, common_length
from grpojax.errors import Refusal
from grpojax.types import Branch, Episode, Prompt, Transcript

SIDES = "chosen", "rejected"


class Pairs(Demonstrations):
    """Takes rows from `data.pairs.split_pair`. Each side has the tokens that sft would give it.

    A prompt's last token may merge with the first of one answer only. The shared prompt then ends
    before that token, and both sides are trained from there, so that they can be compared.
    """

    def shown(self, prompts: Sequence[Prompt]) -> list[Shown]:
        """Give each row's two sides."""
        return [Shown(self._sides(prompt)) for prompt in prompts]

    def _sides(self, prompt: Prompt) -> tuple[Episode, ...]:
        row = prompt.row
        rows = (replace(row, columns={**row.columns, "completion": row.columns[x]}) for x in SIDES)
        sides = [one for own in rows if (one := self._side(replace(prompt, row=own)))]
        if len(sides) < len(SIDES):
            return ()
        branches = [side.branches[0] for side in sides]
        wholes = [branch.context(len(branch.ids)) for branch in branches]
        texts = [whole.ids for whole in wholes]
        if not (shared := min(common_length(texts), *(len(b.prompt) for b in branches))):
            raise Refusal(f"{row.origin}: the two sides do not begin with the same token.")
        if max(map(len, texts)) - shared > self.limit:
            return ()
        episodes, asked = [], replace(prompt, ids=texts[0][:shared])
        for side, branch, whole in zip(sides, branches, wholes, strict=True):
            marks = np.pad(branch.sampled, (len(branch.prompt) - shared, 0), constant_values=True)
            own = Branch.split(whole, shared, marks)
            episodes.append(replace(side, branches=(own,), prompt=asked))
        return tuple(episodes)

    def _side(self, prompt: Prompt) -> Episode | None:
        return self.completion(prompt)


class ScoredPairs(Pairs):
    """Each side has the tokens that `rewards` will give the finished reward model."""

    def __init__(self, text: RewardText, *rest: Any) -> None:
        super().__init__(*rest)
        self._text = text

    def _side(self, prompt: Prompt) -> Episode | None:
        row, written = prompt.row, self._written(prompt.row)
        if self._tokenizer.is_far_too_long(written.text, self.limit):
            return None
        messages = row.columns["completion"]
        side = Episode((), text=messages[-1]["content"], transcript=Transcript(messages))
        is_chat = self._tokenizer.template.is_chat(row)
        ids = self._text.ids(row, side if is_chat else replace(side, transcript=None))
        self._check_vocabulary(row, ids)
        return replace(side, branches=(Branch.given(*np.split(ids, [len(prompt.ids)])),))
