"""Drawing less often the rows whose groups tie, because they are too easy or too hard for now.

The state is one byte for each row: how many of its latest groups tied in a row, up to 3. After one
tie a row is drawn in every 4th epoch, after two in every 8th, and from then on in every 16th. A
group whose rewards differ brings it back to every epoch. So no row is lost, and where most rows
rest, epochs are short, and they come back sooner.
"""

from collections.abc import Iterable

_PERIODS = 1, 4, 8, 16


def is_due(ties: bytes, row: int, epoch: int) -> bool:
    """Tell whether an epoch draws the row at this place. Resting rows take turns at coming back."""
    return row >= len(ties) or (epoch + row) % _PERIODS[ties[row]] == 0


def updated(ties: bytes, outcomes: Iterable[tuple[int, bool]]) -> bytes:
    """Take in some groups, each as its row's place and whether it tied."""
    counts = bytearray(ties)
    for row, has_tied in outcomes:
        counts.extend(bytes(max(row + 1 - len(counts), 0)))
        counts[row] = min(counts[row] + 1, len(_PERIODS) - 1) if has_tied else 0
    return bytes(counts)
