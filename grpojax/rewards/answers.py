"""Where in a worked solution its final answer stands."""

import re
from typing import NamedTuple

_BOX = re.compile(r"\\boxed\s*\{")
_MARKER = re.compile(
    r"####|\banswer\**\s*(?:is\b|:)|(?-i:^A:)|答案\s*[是为為:：]", re.IGNORECASE | re.MULTILINE
)
_CLAUSE_END = re.compile(r"[\n。]|[.!?;](?:\s|$)|\b(?:because|since|as|which|after|for)\b")


class Marked(NamedTuple):
    """What a box holds, or the clause after a marker such as "Answer:"."""

    position: int
    text: str
    is_boxed: bool


def final_part(text: str) -> str:
    """Give what stands in the last `<answer>` after any thinking, or else all that follows that.

    Thinking that never ends holds no answer, unless it has one in those tags.
    """
    after = text.rpartition("</think>")[2]
    if "</answer>" in after or "<answer>" in after:
        return after.rsplit("</answer>", 1)[0].rpartition("<answer>")[2]
    return after.partition("<think>")[0]


def last_boxed(text: str) -> Marked | None:
    r"""Find the last `\boxed{...}`, if it is closed."""
    if not (openings := list(_BOX.finditer(text))):
        return None
    start, first, depth = *openings[-1].span(), 1
    for index in range(first, len(text)):
        depth += {"{": 1, "}": -1}.get(text[index], 0)
        if depth == 0:
            return Marked(start, text[first:index], True)
    return None


def marked(text: str) -> list[Marked]:
    r"""List the last box and all that follows `####`, "the answer is" or "Answer:", last first."""
    found = [box] if (box := last_boxed(text)) else []
    markers = list(_MARKER.finditer(text))
    ends = [marker.start() for marker in markers[1:]] + [len(text)]
    for marker, end in zip(markers, ends, strict=False):
        rest = text[marker.end() : end].lstrip(" :：*\r\n")
        is_heading = marker[0] == "####" and re.match(r"[^\W\d]{2}", rest)
        if not is_heading:
            clause = _CLAUSE_END.split(rest, maxsplit=1)[0]
            found.append(Marked(marker.start(), clause.strip(" *\r"), False))
    return sorted(found, reverse=True)
