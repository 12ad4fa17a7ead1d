"""The built-in rewards. Each scores one completion, from its `text`, `answer` or `tokens`."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from grpojax.rewards import expressions
from grpojax.rewards.answers import final_part, last_boxed
from grpojax.rewards.letters import chosen_letter, whole_letter
from grpojax.rewards.numbers import final_number, last_number, whole_number

_A_NUMBER = "one number (decimals take a point); the math reward reads expressions and lists"


def gsm8k(text: str, answer: str) -> float:
    """1 if the solution's final number equals the answer's."""
    wanted = whole_number(answer)
    return float(wanted is not None and final_number(text) == wanted)


def arithmetic(text: str, answer: str) -> float:
    """1 if the last number in the text is the answer."""
    wanted = whole_number(answer)
    return float(wanted is not None and last_number(final_part(text)) == wanted)


def math(text: str, answer: str) -> float:
    """1 if math-verify finds the final expression equal to the answer."""
    return float(expressions.is_equal(text, answer))


def exact(text: str, answer: str, ignore_case: bool = False) -> float:
    """1 if the text, or its final part, is the answer, apart from the spaces around it."""
    fold = str.casefold if ignore_case else str
    return float(fold(answer.strip()) in (fold(text.strip()), fold(final_part(text).strip())))


def regex(text: str, pattern: str, answer: str | None = None) -> float:
    """1 if the pattern matches. The last match's group `answer`, if any, must be the answer."""
    matches = list(re.finditer(pattern, text, re.DOTALL))
    if matches and "answer" in matches[-1].re.groupindex:
        return exact(matches[-1]["answer"] or "", answer) if answer else 0.0
    return float(bool(matches))


def choice(text: str, answer: str) -> float:
    """1 if the chosen letter is the answer's."""
    wanted = whole_letter(answer)
    return float(wanted is not None and chosen_letter(text) == wanted)


def length(tokens: int, target: int = 0, scale: float = 100) -> float:
    """−|tokens − target| / scale."""
    return -abs(tokens - target) / scale


def given_answer(text: str) -> Hashable:
    """Read a completion's answer when no built-in reward says how: its box, else its number."""
    box = last_boxed(final_part(text))
    return "".join(box.text.split()) if box else final_number(text)


@dataclass(frozen=True)
class BuiltIn:
    """A built-in reward, and what the rest of the program needs to know of it.

    `read_truth` reads a row's whole answer, and gives None unless that is what the reward `wants`.
    `read_vote` reads a completion's answer, for majority voting. With `call_seconds`, the function
    runs in other processes, each prepared by `warm_up`, and a call that takes longer scores 0.
    """

    function: Callable[..., float]
    read_truth: Callable[[str], object] | None = None
    wants: str = "an answer"
    read_vote: Callable[[str], Hashable] = given_answer
    call_seconds: float | None = None
    warm_up: Callable[[], object] = lambda: None


BUILT_IN = {
    "gsm8k": BuiltIn(gsm8k, whole_number, _A_NUMBER, final_number),
    "arithmetic": BuiltIn(
        arithmetic, whole_number, _A_NUMBER, lambda text: last_number(final_part(text))
    ),
    "math": BuiltIn(
        math,
        expressions.accepted,
        "an expression, a list of accepted ones as texts, or a solution that boxes or marks one",
        call_seconds=5.0,
        warm_up=lambda: math("1", "1"),
    ),
    "exact": BuiltIn(exact, str, read_vote=lambda text: final_part(text).strip()),
    "regex": BuiltIn(regex),
    "choice": BuiltIn(
        choice,
        whole_letter,
        "one letter from A to J, which data.transform can make of an option's number",
        chosen_letter,
    ),
    "length": BuiltIn(length),
}
