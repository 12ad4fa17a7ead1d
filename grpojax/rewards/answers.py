"""Finding the final answer in a worked solution."""

import re
from fractions import Fraction

# A minus sign after a digit or a bracket is a subtraction. Commas group thousands only in threes.
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)])-\$?)?"
    r"(?P<digits>\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:/(?P<divisor>[1-9]\d*)(?!\.?\d))?"
)
_MARKER = re.compile(r"####|\banswer\s*(?:is\b|:)|^A:", re.IGNORECASE | re.MULTILINE)
_CLAUSE_END = re.compile(r"\n|[.!?;](?:\s|$)|\(|\b(?:because|since|as|which|after|for)\b")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_MAX_DIGITS = 400


def last_number(text: str) -> Fraction | None:
    """Read the last number in `text`; `$70,000`, `70000.00` and `70{,}000` are all equal."""
    text = _LATEX_FRACTION.sub(r"\1/\2", text).replace("\N{MINUS SIGN}", "-")
    for spacing in ("{,}", ",\\!", "\\,"):
        text = text.replace(spacing, ",")
    matches = list(_NUMBER.finditer(text.replace("\\$", "$")))
    if not matches or len(matches[-1][0]) > _MAX_DIGITS:
        return None
    match = matches[-1]
    value = Fraction(match["digits"].replace(",", "")) / int(match["divisor"] or 1)
    return -value if match["minus"] else value


def last_boxed(text: str) -> tuple[int, str] | None:
    r"""Find the last `\boxed{...}`, if it is closed: its position and its content."""
    start = text.rfind("\\boxed{")
    if start < 0:
        return None
    first = start + len("\\boxed{")
    depth = 1
    for index in range(first, len(text)):
        depth += {"{": 1, "}": -1}.get(text[index], 0)
        if depth == 0:
            return start, text[first:index]
    return None


def final_number(text: str) -> Fraction | None:
    r"""Read the number that a solution gives as its answer.

    The last marked answer (`####`, `\boxed{}`, "the answer is", "Answer:") wins, whatever follows
    it. Without one, the last number does. Of several candidates only the last ever counts.
    """
    marked = [box] if (box := last_boxed(text)) else []
    markers = list(_MARKER.finditer(text))
    ends = [marker.start() for marker in markers[1:]] + [len(text)]
    for marker, end in zip(markers, ends, strict=False):
        rest = text[marker.end() : end].lstrip(" :*(\r\n")
        is_heading = marker[0] == "####" and rest[:1].isalpha()
        if not is_heading:
            marked.append((marker.start(), _CLAUSE_END.split(rest, maxsplit=1)[0]))
    for _, clause in sorted(marked, reverse=True):
        if (number := last_number(clause)) is not None:
            return number
    return last_number(text)
