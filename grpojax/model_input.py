"""What a model reads."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import numpy as np


@dataclass(frozen=True, slots=True)
class Media:
    """An image, or one tile of it: the tower's output replaces `length` tokens from `start` on.

    Those are `grid` rows by columns. Equal `digest`s mean equal pixels. `load` gives them in
    float32 as the image processor does: [3, height, width] for a tile of SmolVLM's, and
    [patches, values] for Qwen's. Any thread may call it, and none may write to the array.
    """

    start: int
    length: int
    digest: str
    grid: tuple[int, int]
    load: Callable[[], np.ndarray] = field(compare=False, repr=False)

    @property
    def end(self) -> int:
        """The place after its last token."""
        return self.start + self.length


def moved(media: Iterable[Media], by: int) -> tuple[Media, ...]:
    """Give the same images, so many tokens later."""
    return tuple(replace(one, start=one.start + by) for one in media)


@dataclass(frozen=True, eq=False, slots=True)
class ModelInput:
    """Token ids, in int32, and the images that stand in them, in order.

    Whether two inputs are the same is told by `key`, and never by `ids`: two images of one size
    have the same ids. An image's token outside of `media` is a token like any other.
    """

    ids: np.ndarray
    media: tuple[Media, ...] = ()

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def key(self) -> bytes:
        """Equal for inputs for which a model computes the same."""
        return self.ids.tobytes() + "".join(f"{x.start}:{x.digest};" for x in self.media).encode()

    def followed_by(self, more: "np.ndarray | ModelInput") -> "ModelInput":
        """Append tokens, or another input."""
        if isinstance(more, np.ndarray):
            more = ModelInput(more)
        media = self.media + moved(more.media, len(self))
        return ModelInput(np.concatenate([self.ids, more.ids]), media)

    def before(self, end: int) -> "ModelInput":
        """Give so many of its first tokens, or fewer if that would cut an image."""
        end = next((one.start for one in self.media if one.start < end < one.end), end)
        return ModelInput(self.ids[:end], tuple(one for one in self.media if one.end <= end))

    def after(self, start: int) -> "ModelInput":
        """Give the rest from a place that is in no image."""
        later = (one for one in self.media if one.start >= start)
        return ModelInput(self.ids[start:], moved(later, -start))

    def extends(self, start: "ModelInput") -> bool:
        """Tell whether it begins with that input."""
        return self.before(len(start)).key == start.key
