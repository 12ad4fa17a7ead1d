"""Reading numbers: the one that a solution ends on, and the one that an answer column holds."""

import re
import unicodedata
from fractions import Fraction

from grpojax.rewards.answers import final_part, marked

_MAX_DIGITS = 400
# A minus sign after a digit, a letter or a bracket subtracts. Commas group thousands in threes.
_NUMBER = re.compile(
    r"(?P<minus>(?<![0-9A-Za-z_)])-[$€£¥]?)?"
    r"(?:(?P<whole>\d+) (?=\d\d?/[1-9]\d?(?!\d|[./]\d)))?"
    r"(?P<digits>[1-9]\d{0,2}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:/(?P<divisor>[1-9]\d*)(?!\.?\d)|[eE](?P<power>[+-]?\d{1,3})(?!\d))?"
)
_LENGTH = r"[cdkm]?m|in|ft|yd|mi|s|inches|feet|yards|miles|units|(?:centi|kilo)?met(?:er|re)s"
_RESPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\{,\}|,\\!|(?<=\d)\\,(?=\d{3})", ","),
        (r"\\([$%])", r"\1"),
        (r"\\[,;! ]|[~\xa0]", " "),
        (r"\\(?:text\w{0,2}|math(?:rm|bf)|mbox)\{([^{}]*)\}", r" \1"),
        ("[\N{MINUS SIGN}\N{FULLWIDTH HYPHEN-MINUS}]|\N{EN DASH}(?=\\d)", "-"),
        (rf"(?<![A-Za-z])({_LENGTH}) ?\^\{{?-?[123]\}}?", r"\1"),
        (r"\^\{?\\circ\}?", "°"),
        (r" ?(?:\\times|\\cdot|[×x*]) ?10\^(?:\{([+-]?\d+)\}|([+-]?\d+))", r"e\1\2"),
        (r"\\[dt]?frac(\d)(\d)", r"\\frac{\1}{\2}"),
        (r"(?<=\d) ?(?=\\[dt]?frac\{\d+\}\{\d+\})", " "),
        (r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2"),
    ]
]
_FRACTION_SIGN = re.compile(r"(\d?) ?([¼-¾⅐-⅞])")
# What makes a number only a part of a root, a power, a fraction, a time or a multiple of π.
_BOUND_BEFORE = re.compile(r"(?:\\sqrt|sqrt\(|√|[\^_]|\}\{|\d:|(?:pi|π)/)[{(]?\Z")
_BOUND_AFTER = re.compile(r" ?(?:\\pi|π|\\sqrt|√|\^|[x-z]\b)")
_OPERATOR_BEFORE = re.compile(r"[\d)] ?(?:[-+*/×÷]|\\times|\\cdot|\\div|\\pm) ?\$?\Z")
_SCALES = r"hundred|thousand|[mb]illion|trillion|dozen|lakh|crore|pi|sqrt|squared|cubed|or|and"
_UNIT_WORD = rf"(?!(?i:{_SCALES})s?\b)(?:[A-Za-z]{{2,}}[²³]?|[ghlmsL][²³]?)\.?(?![A-Za-z])"
UNIT = rf"\(?{_UNIT_WORD}(?:[ /-]{_UNIT_WORD}){{0,3}}\)?"
"""A few words after a number that leave its value as it is."""
_ALONE = re.compile(
    rf"(?:[a-z] ?= ?)?(?:[$€£¥+*]|\\[(\[]| )*{_NUMBER.pattern}"
    rf"(?:[$€£*%.]|°[CF]?|\\[)\]]| )*(?:{UNIT})?[$*. ]*"
)


def last_number(text: str) -> Fraction | None:
    """Read the last number, unless it is part of a term. `$70,000` and `70{,}000.00` are equal."""
    return _last(_respelled(text), [_BOUND_BEFORE])


def final_number(text: str) -> Fraction | None:
    r"""Read the number that a solution gives as its answer.

    The last marked answer (`####`, `\boxed{}`, "the answer is", "Answer:") wins, whatever follows
    it. Without one, the last number does. Of several candidates only the last ever counts.
    """
    text = final_part(text)
    for _, clause, is_boxed in marked(text):
        clause = _respelled(clause)
        clause = re.split(r"(?<![a-z])\(" if is_boxed else r"\s\(", clause)[0] or clause
        if is_boxed or re.search(r"\d", clause):
            return _last(clause, [_BOUND_BEFORE, _OPERATOR_BEFORE])
    return last_number(text)


def whole_number(answer: str) -> Fraction | None:
    """Read an answer that is one number, perhaps with a unit, or a solution that marks one."""
    answer = final_part(answer)
    found = marked(answer)
    clause = next((one.text for one in found if one.is_boxed or "\\boxed" not in one.text), answer)
    match = _ALONE.fullmatch(_respelled(clause).strip()) if len(clause) < _MAX_DIGITS else None
    return _value(match) if match else None


def _respelled(text: str) -> str:
    for pattern, replacement in _RESPELLINGS:
        text = pattern.sub(replacement, text)

    def spelled_out(sign: re.Match[str]) -> str:
        fraction = unicodedata.normalize("NFKC", sign[2]).replace("\N{FRACTION SLASH}", "/")
        return f"{sign[1]} {fraction}"

    return _FRACTION_SIGN.sub(spelled_out, text)


def _last(text: str, bonds: list[re.Pattern[str]]) -> Fraction | None:
    matches = list(_NUMBER.finditer(text))
    if not matches or len(matches[-1][0]) > _MAX_DIGITS:
        return None
    start, end = matches[-1].span()
    is_bound = any(bond.search(text, max(start - 12, 0), start) for bond in bonds)
    return None if is_bound or _BOUND_AFTER.match(text, end) else _value(matches[-1])


def _value(match: re.Match[str]) -> Fraction:
    value = Fraction(match["digits"].replace(",", "")) / int(match["divisor"] or 1)
    value = value * Fraction(10) ** int(match["power"] or 0) + int(match["whole"] or 0)
    return -value if match["minus"] else value
