"""CSV and TSV: which line is the header, and which cells are whose."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice

from grpojax.errors import Refusal

_HEADER_SEARCH_LINES = 20
_TOTAL = re.compile(
    r"\W*((?i:(grand |sub-? ?)?total[se]?|totaal|gesamt|summe|итого)|合计|总计|合計"
    r"|Sum|SUM|Average)( \(.*\))?\W*"
)
_FIGURE = re.compile(r"\W*|[^\w=]*\d[\d\s.,']*(\W*|[^\W\d]+)|=\w+\(.*\)")
"""What a row of totals has beside its label: nothing, a number with any unit, or a formula."""
log = logging.getLogger(__name__)


class Cells(dict[str, str]):
    """A table's row. Unlike in other formats, its numbers are text too."""


def plain_name(name: str) -> str:
    """Spell a column's name without its case and spaces."""
    return "_".join(name.lower().split())


def read_table(
    lines: Iterator[str], file: str, delimiters: str, known: Collection[str]
) -> Iterator[tuple[str, Cells]]:
    """Yield the rows under the header, which names one of the `known` columns if any line does."""
    top = list(islice(lines, _HEADER_SEARCH_LINES + 1))
    delimiter, first = _find_header(top, delimiters, known)
    if "".join(top[: first - 1]).strip():
        log.warning("%s: the header is on line %d; the text above it is not data.", file, first)
    rows = _rows(chain(top[first - 1 :], lines), file, delimiter, first)
    header = [name.strip() for name in next(rows, (0, []))[1]]
    if repeated := [name for name, n in Counter(filter(None, header)).items() if n > 1]:
        raise Refusal(f"{file}, line {first}: two columns are named {repeated[0]!r}. Rename one.")
    width = max((index + 1 for index, name in enumerate(header) if name), default=0)
    for number, (line, cells) in enumerate(rows):
        if cells == header:
            log.warning("%s, line %d repeats the header and is not data.", file, line)
        elif number and _holds_totals(cells):
            log.warning("%s, line %d holds totals and is not data.", file, line)
        elif len(cells) < width or "".join(cells[width:]).strip():
            raise Refusal(
                f"{file}, line {line} has {len(cells)} cells, but the header has {width}. "
                f"Give each column a cell, and put quotes around cells that hold {delimiter!r}."
            )
        else:
            named = zip(header, cells, strict=False)
            yield f"{file}, line {line}", Cells((name, cell) for name, cell in named if name)


def _holds_totals(cells: Sequence[str]) -> bool:
    """Tell `Total,12` from `Sum,What is 1 + 1?,2`, whose first cell is a kind of question."""
    words = [cell for cell in cells if not _FIGURE.fullmatch(cell)]
    return len(words) == 1 and len(cells) > 1 and bool(_TOTAL.fullmatch(words[0]))


def _find_header(top: Sequence[str], delimiters: str, known: Collection[str]) -> tuple[str, int]:
    """Choose the delimiter and the header's line: the first that names the most known columns."""
    candidates = []
    for delimiter in delimiters:
        table = [[cell.strip().strip('"') for cell in line.split(delimiter)] for line in top]
        widths = [sum(map(bool, cells)) for cells in table]
        for at, cells in enumerate(table[:_HEADER_SEARCH_LINES]):
            names = len({plain_name(cell) for cell in cells} & set(known))
            if names == 1 and at and widths[at - 1] >= widths[at] > 1:
                names = 0  # Under a line as wide as itself, it is data with a word like "question".
            heads_a_table = widths[at] > 1 and any(width > 1 for width in widths[at + 1 :])
            if widths[at]:
                # Without a known name, only the first line of several cells can be the header.
                rank = names, heads_a_table if names else widths[at] > 1, -at
                candidates.append((rank, delimiter, at + 1))
    _, delimiter, line = max(candidates, key=lambda found: found[0], default=((), ",", 1))
    return delimiter, line


def _rows(
    lines: Iterable[str], file: str, delimiter: str, line: int
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not blank, with its first line. Only quoted cells keep spaces."""
    taken: list[str] = []

    def watched() -> Iterator[str]:
        for text in lines:
            taken.append(text)
            yield text

    width = 0
    try:
        for cells in csv.reader(watched(), delimiter=delimiter, strict=True, skipinitialspace=True):
            if _looks_like_rows(taken, cells, delimiter, width):
                raise Refusal(
                    f"{file}, line {line}: a quote opens a cell that runs to line "
                    f"{line + len(taken) - 1}, though each of those lines could be a row. If they "
                    "are rows, put quotes around each cell that has a quote in it, with its own "
                    "quotes doubled. If they are one cell, save the table as JSONL."
                )
            if any(cell.strip() for cell in cells):
                written, width = "".join(taken), width or len(cells)
                yield line, [_as_meant(cell, written) for cell in cells]
            line += len(taken)
            taken.clear()
    except csv.Error as error:
        raise Refusal(
            f"{file}, line {line}: {error}. A cell that has a quote in it must be in quotes "
            "itself, with its own quotes doubled."
        ) from None


def _as_meant(cell: str, written: str) -> str:
    if (bare := cell.strip()) in ("", cell):
        return bare
    return cell if '"' + cell.replace('"', '""') + '"' in written else bare


def _looks_like_rows(
    lines: Sequence[str], cells: Sequence[str], delimiter: str, width: int
) -> bool:
    """Tell whether each of the several lines of one row would be a whole row by itself.

    Prose may have a comma on every line too. But it has a space after each, unless that is in a
    number such as 1,200, so only other commas count, if the table's own have no space.
    """
    lines = [line.rstrip("\r\n") for line in lines if line.strip()]
    if min(len(lines), width) < 2 or any(line.count(delimiter) < width - 1 for line in lines):
        return False
    mark = re.escape(delimiter)
    if delimiter == "\t" or re.search(rf'[^"]"{mark} |{mark} "[^"]', "\n".join(lines)):
        return True
    bare = re.compile(rf"{mark}\S")
    inside = re.sub(r"(?<=\d),(?=\d{3}\b)", "", "\n".join(cell for cell in cells if "\n" in cell))
    return all(map(bare.search, lines)) and bool(bare.search(inside))
