"""Comparing expressions with math-verify, which reads only what is set off as mathematics."""

import math
import re
from contextlib import suppress
from typing import Any

from grpojax.rewards.answers import final_part, last_boxed, marked
from grpojax.rewards.numbers import UNIT
from grpojax.runtime.python_text import literal

_DELIMITER = re.compile(r"(?<!\\)\$|\\[(\[]")
_NOT_PROSE = re.compile(
    r"\\(?:text\w*|math\w+|mbox|begin|end|operatorname)\{[^{}]*\}|\\[A-Za-z]+"
    r"|\b(?:sqrt|sin|cos|tan|cot|sec|csc|arc\w{3}|log|exp|mod|and)\b"
)
_PROSE = re.compile(r"(?<!\S)(?:[A-Za-z']{3,}|is|to|of|so|it|be)[,.:]?(?!\S)|[\u0400-\ud7af]+")
_RESPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<![\w.])(\d+(?:\.\d+)?)[eE]\+?(-?\d+)(?![\w.])", r"\1\\times10^{\2}"),
        (r"(?<![\w.])(\d+) (\d+)/(\d+)(?![\w.])", r"\1\\frac{\2}{\3}"),
        (r"(?<=\d)(?: |\\,)(?=\d{3}(?!\d))", ""),
    ]
]
_NUMBER_WITH_UNIT = re.compile(rf"((?:\\?\$)?-?[\d.,/]+|[^A-Za-z]*\\[^ ]*\}}) +{UNIT}(?:\^[23])?")
_MAX_WORDS = 4


def accepted(answer: str) -> list[str] | None:
    """Give each answer that a row accepts, set off. Prose that marks no answer gives None."""
    found = [_set_off(one, _MAX_WORDS) for one in _alternatives(answer)]
    return None if None in found else list(filter(None, found))


def is_equal(text: str, answer: str) -> bool:
    """Tell whether a solution's final expression equals one that the row accepts."""
    from math_verify import verify

    marked_off = _set_off(text, 0)
    given = _parse(marked_off or final_part(text), is_set_off=bool(marked_off))
    return any(
        verify(wanted, given, float_rounding=_decimals(wanted + given), timeout_seconds=None)
        for wanted in (_parse(one, is_set_off=True) for one in accepted(answer) or [])
    )


def _alternatives(answer: str) -> list[str]:
    """A list of texts names several right answers. One of numbers may be an interval."""
    if re.match(r"""\s*\[\s*["']""", answer):
        with suppress(ValueError, SyntaxError):
            items = literal(answer.strip())
            if all(isinstance(item, str) for item in items):
                return list(items)
    return [answer]


def _set_off(text: str, words: int) -> str | None:
    """Give a text whose boxes hold its answer. Unmarked, that is one word, or has few `words`."""
    text = final_part(text)
    if last_boxed(text):
        return _respelled(text)
    clause = next((one.text for one in marked(text) if one.text), text).strip().removesuffix(".")
    clause = _DELIMITER.sub("", re.sub(r"\\[)\]]", "", clause)).strip()
    if with_unit := _NUMBER_WITH_UNIT.fullmatch(clause):
        clause = with_unit[1]
    prose = _PROSE.findall(_NOT_PROSE.sub(" ", clause))
    is_prose = len(prose) > words or (prose and re.search(r"\d", clause))
    if not clause or (is_prose and not clause.isalpha()) or "\n\n" in clause:
        return None
    return f"\\boxed{{{_respelled(clause)}}}"


def _respelled(text: str) -> str:
    """math-verify takes the e of 3e-3 for Euler's number, and a space for a product."""
    for pattern, replacement in _RESPELLINGS:
        text = pattern.sub(replacement, text)
    return text


def _parse(text: str, is_set_off: bool) -> list[Any]:
    """A box that cannot be parsed is compared as text, and never searched for its last digits."""
    from math_verify import LatexExtractionConfig, parse

    # Its own timeouts are off: this runs in a process that the trainer kills at the deadline.
    if not is_set_off:
        return list(parse(text, parsing_timeout=None))
    boxes = [LatexExtractionConfig(boxed_match_priority=0)]
    return list(parse(text, boxes, extraction_mode="first_match", parsing_timeout=None))


def _decimals(parsed: list[Any]) -> int:
    """Round to six decimals, or to as many as leave the smallest number four digits."""
    from sympy import Float

    sizes = [abs(x) for one in parsed if hasattr(one, "atoms") for x in one.atoms(Float) if x]
    return max([6, *(3 - math.floor(math.log10(max(size, 1e-300))) for size in sizes)])
