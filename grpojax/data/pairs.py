"""Rows with a `chosen` and a `rejected` answer, in the forms that TRL takes."""

from dataclasses import replace

from grpojax.chat.media import refuse_media
from grpojax.chat.messages import read_prompt
from grpojax.chat.pairs import SIDES
from grpojax.data.conversations import answer_of, as_text, check_answer
from grpojax.errors import Refusal
from grpojax.runtime.plain_data import digest
from grpojax.types import Messages, Row, as_messages

_Content = str | Messages


def split_pair(row: Row, is_needed: bool = True) -> Row:
    """Give the row a prompt, and on each side the messages that follow it.

    Whatever both sides begin with is the prompt. So these two rows are one and the same:

        prompt: [Q]   chosen: [A]      rejected: [B]
                      chosen: [Q, A]   rejected: [Q, B]
    """
    if row.prompt and not is_needed and not row.columns.keys() >= {*SIDES}:
        return row
    try:
        refuse_media(row.columns)
        prompt, *sides = _parts(row)
        for answer in sides:
            if not answer or answer[0]["role"] != "assistant":
                raise ValueError("the sides must part at a message of the assistant's in each.")
            # Saying nothing may well be what is rejected.
            check_answer([*as_messages(prompt), *answer], answer, may_be_empty=answer is sides[1])
        if not prompt:
            raise ValueError("there is no `prompt`, and the sides do not begin with a common one.")
    except ValueError as problem:
        raise Refusal(f"{row.origin}: {problem}") from None
    answers = dict(zip(SIDES, map(answer_of, sides), strict=True))
    return replace(
        row,
        id=digest([prompt, answers])[:16],
        prompt=prompt,
        columns={**row.columns, **answers},
        is_plain=not row.prompt and isinstance(prompt, str),
    )


def _parts(row: Row) -> tuple[_Content, Messages, Messages]:
    chosen, rejected = (_side(row, name) for name in SIDES)
    if as_messages(chosen, "assistant") == as_messages(rejected, "assistant"):
        raise ValueError(
            "`chosen` and `rejected` are equal, so neither is preferred. To drop such rows, have "
            "data.transform return None for them."
        )
    prompt = row.prompt
    if not prompt and isinstance(chosen, str) and isinstance(rejected, str):
        prompt = chosen[: _shared(chosen, rejected)].removesuffix(" ")  # A word's token has it.
        chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
    good, bad = as_messages(chosen, "assistant"), as_messages(rejected, "assistant")
    if not (shared := _shared(good, bad)):
        return prompt, good, bad
    # UltraFeedback has whole conversations, and their prompt once more in a column.
    if isinstance(prompt, str):
        is_whole = not prompt or good[0]["role"] != "assistant"
    else:
        is_whole = good[: len(prompt)] == prompt
    return [*([] if is_whole else as_messages(prompt)), *good[:shared]], good[shared:], bad[shared:]


def _shared(one: _Content, other: _Content) -> int:
    differing = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def _side(row: Row, name: str) -> _Content:
    if (value := row.columns.get(name)) is None:
        raise ValueError(
            f"a pair needs `chosen` and `rejected`, and {name!r} is missing from "
            f"{list(row.columns)!s:.300}. data.transform can make them of other columns."
        )
    return read_prompt(as_text(value, name), name, True, row.is_padded)
