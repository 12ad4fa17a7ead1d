"""The fixed sizes of the JAX engine's programs. All but `lanes` are those of one lane."""

from dataclasses import dataclass
from math import ceil

from grpojax.engines.engine import SamplingSettings
from grpojax.models.ops.delta_rule import CHUNK
from grpojax.models.ops.kernels import PAGE

TOKENS_A_CALL = 16
"""The most that is decoded before the host looks for stop strings and signals."""
_SHORT = 32
"""Completions of up to this many tokens get smaller pages, and are not worth further widths."""
_NARROWER = 3 / 4, 1 / 2, 1 / 4, 1 / 8
_PREFILL_RUN = CHUNK


def page_size(new_tokens: int, on_cpus: bool) -> int:
    """Give the tokens of a page in the plain form, where each costs a GPU a round of launches."""
    if on_cpus:
        return _SHORT if new_tokens <= _SHORT else 64
    return min(PAGE * ceil(new_tokens / PAGE), 256)


def group_pages(page: int, size: int, new_tokens: int, prompt_tokens: int) -> int:
    """Count the pages that a group takes at its full length."""
    return ceil(prompt_tokens / page) + size * ceil(new_tokens / page)


@dataclass(frozen=True)
class ReadShape:
    """Room for `passes` of `columns` pages, each of which up to `askers` tokens read."""

    passes: int
    columns: int
    askers: int


@dataclass(frozen=True)
class Sizes:
    """What follows from the settings. CPUs do best with few pages and tokens at a time."""

    sampling: SamplingSettings
    lanes: int
    on_cpus: bool
    recurs: bool = False
    by_kernel: bool = False

    @property
    def page(self) -> int:
        """The tokens of a page."""
        return PAGE if self.by_kernel else page_size(self.sampling.max_new_tokens, self.on_cpus)

    @property
    def pages(self) -> int:
        """The pages of the pool."""
        sampling = self.sampling
        shape = sampling.group_size, sampling.max_new_tokens, sampling.prompt_tokens
        return ceil(sampling.groups / self.lanes) * group_pages(self.page, *shape)

    @property
    def state_rows(self) -> int:
        """The prompts and completions for which a model that `recurs` has room."""
        return ceil(self.sampling.groups / self.lanes) * (self.sampling.group_size + 1)

    @property
    def widths(self) -> list[int]:
        """The numbers of slots that decoding is compiled for, in rising order."""
        most = ceil(self.sampling.groups / self.lanes) * self.sampling.group_size
        shares = _NARROWER if self.sampling.max_new_tokens > _SHORT else ()
        return sorted({most, *(min(4 * ceil(most * share / 4), most) for share in shares)})

    @property
    def prefill_tokens(self) -> int:
        """The most tokens of one call to prefill."""
        return 256 if self.on_cpus else 2048

    @property
    def prefill_runs(self) -> int:
        """The most runs of neighbouring tokens in such a call."""
        return 4 * self.prefill_tokens // _PREFILL_RUN

    @property
    def listed_pages(self) -> int:
        """The most pages that one token reads. An ended slot runs on until its call ends."""
        tokens = self.sampling.prompt_tokens + self.sampling.max_new_tokens + TOKENS_A_CALL
        return ceil(tokens / self.page) + 1

    def prefill_reads(self, room: int) -> ReadShape:
        """Size what a call to prefill reads, if it has `room` tokens."""
        tokens = self.sampling.prompt_tokens + self.sampling.max_new_tokens + self.page
        askers = min(_PREFILL_RUN, room // 2)
        return self._reads(self.prefill_runs, tokens, room // askers, askers)

    def decode_reads(self, width: int) -> tuple[ReadShape, ReadShape]:
        """Size what `width` slots read of their prompts, and of their own tokens."""
        sampling, size = self.sampling, self.sampling.group_size
        return (
            self._reads(width, sampling.prompt_tokens, ceil(width / size), size),
            self._reads(width, sampling.max_new_tokens, width, 1),
        )

    def _reads(self, readers: int, tokens: int, columns: int, askers: int) -> ReadShape:
        if self.on_cpus:
            # XLA would share a gather of several pages among the cores, and then multiply on one.
            # A single page is copied by the core that needs it, and stays in its cache.
            columns = 1
        return ReadShape(ceil(tokens / self.page) * ceil(readers / columns), columns, askers)
