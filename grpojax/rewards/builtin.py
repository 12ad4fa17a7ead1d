"""The built-in rewards. Each scores one completion, from its `text`, `answer` or `tokens`."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from grpojax.rewards.answers import final_number, last_boxed, last_number

_DECIMAL_COMMA = re.compile(r"\s*-?([\d.]+,(\d{1,2}|\d{4,})|(0|\d{4,}|\d+\.\d+),\d+)\s*")
_CHOICE = re.compile(r"(?<![\w'])\(?([A-J])\)?(?![\w'])")
_MARKED_CHOICE = re.compile(
    r"(?i:####|answer\s*(?:is\b|:)|\\boxed\{(?:\\text\{)?)[\s:*]*\(?([A-J])(?![\w'])"
)


def gsm8k(text: str, answer: str) -> float:
    """1 if the solution's final number equals the answer's."""
    wanted = final_number(answer)
    return float(wanted is not None and final_number(text) == wanted)


def arithmetic(text: str, answer: str) -> float:
    """1 if the last number in the text is the answer."""
    wanted = last_number(answer)
    return float(wanted is not None and last_number(text) == wanted)


def math(text: str, answer: str) -> float:
    """1 if math-verify finds the final expression equal to the answer."""
    from math_verify import parse, verify

    # Its own timeouts are off: this runs in a process that the trainer kills at the deadline.
    box = last_boxed(answer)
    is_bare = not (box or "$" in answer or "####" in answer)
    gold = f"${answer}$" if is_bare else answer.rpartition("####")[2]
    wanted, given = parse(gold, parsing_timeout=None), parse(text, parsing_timeout=None)
    return float(verify(wanted, given, timeout_seconds=None))


def exact(text: str, answer: str, ignore_case: bool = False) -> float:
    """1 if the text is the answer, apart from the spaces around it."""
    given, wanted = text.strip(), answer.strip()
    return float(given.casefold() == wanted.casefold() if ignore_case else given == wanted)


def regex(text: str, pattern: str, answer: str | None = None) -> float:
    """1 if the pattern matches. The last match's group `answer`, if any, must be the answer."""
    matches = list(re.finditer(pattern, text, re.DOTALL))
    if matches and "answer" in matches[-1].re.groupindex:
        return exact(matches[-1]["answer"] or "", answer) if answer else 0.0
    return float(bool(matches))


def chosen_letter(text: str) -> str | None:
    """Read the last letter from A to J that is marked as the answer, or else that stands alone."""
    # "I think" and "A cat" are words, not choices.
    unmarked = re.sub(r"\bI(?= [a-z])|(?:^|(?<=[.!?] ))A(?= (?!is\b|or\b)[a-z])", "", text)
    letters = _MARKED_CHOICE.findall(text) or _CHOICE.findall(unmarked)
    return letters[-1] if letters else None


def choice(text: str, answer: str) -> float:
    """1 if the chosen letter is the answer's."""
    wanted = chosen_letter(answer.upper())
    return float(wanted is not None and chosen_letter(text) == wanted)


def length(tokens: int, target: int = 0, scale: float = 100) -> float:
    """−|tokens − target| / scale."""
    return -abs(tokens - target) / scale


def given_answer(text: str) -> Hashable:
    """Read a completion's answer when no built-in reward says how: its box, else its number."""
    box = last_boxed(text)
    return "".join(box[1].split()) if box else final_number(text)


def _load_math_verify() -> None:
    import math_verify

    math_verify.parse("$1$", parsing_timeout=None)


def _no_decimal_comma(read: Callable[[str], object]) -> Callable[[str], object]:
    return lambda answer: None if _DECIMAL_COMMA.fullmatch(answer) else read(answer)


@dataclass(frozen=True)
class BuiltIn:
    """A built-in reward, and what the rest of the program needs to know of it.

    `read_truth` reads a row's answer, and gives None for a row that could never score. `read_vote`
    reads a completion's answer, for majority voting. With `call_seconds`, the function runs in
    other processes, each prepared by `warm_up`, and a call that takes longer scores 0.
    """

    function: Callable[..., float]
    read_truth: Callable[[str], object] | None = None
    read_vote: Callable[[str], Hashable] = given_answer
    call_seconds: float | None = None
    warm_up: Callable[[], None] = lambda: None


BUILT_IN = {
    "gsm8k": BuiltIn(gsm8k, _no_decimal_comma(final_number), final_number),
    "arithmetic": BuiltIn(arithmetic, _no_decimal_comma(last_number), last_number),
    "math": BuiltIn(math, str, call_seconds=5.0, warm_up=_load_math_verify),
    "exact": BuiltIn(exact, str, str.strip),
    "regex": BuiltIn(regex),
    "choice": BuiltIn(choice, lambda answer: chosen_letter(answer.upper()), chosen_letter),
    "length": BuiltIn(length),
}
