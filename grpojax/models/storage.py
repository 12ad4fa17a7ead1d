"""How a folder's files hold the tensors, where that is not one for one.

Our tensors are vectors and matrices under the names that transformers gives them in memory. On
disk one may have another name or more axes, or be stored expert by expert. In every case its rows
are those of its pieces, one after another. The exception is gpt-oss's experts, whose matrices are
stored transposed, or else in MXFP4.
"""

from collections.abc import Collection, Container, Iterator
from typing import NamedTuple

import numpy as np

from grpojax.models import mxfp4
from grpojax.models.spec import Spec
from grpojax.models.tensors import PEFT_PREFIX, Architecture, Tensor


class StoredPiece(NamedTuple):
    """A tensor on disk. If it is `transposed`, it holds each expert's matrix as [in, out]."""

    name: str
    shape: tuple[int, ...]
    transposed: bool = False

    def in_mxfp4(self) -> list["StoredPiece"]:
        """Give the codes and the scales that may stand for a transposed piece."""
        experts, inputs, outputs = self.shape
        blocks = experts, outputs, -(-inputs // mxfp4.BLOCK)
        codes = StoredPiece(f"{self.name}_blocks", (*blocks, mxfp4.BLOCK // 2), transposed=True)
        return [codes, StoredPiece(f"{self.name}_scales", blocks)]


Layout = dict[str, list[StoredPiece]]
"""The pieces of each public name."""


def layout_of(architecture: Architecture, stored: Container[str]) -> Layout:
    """Find each tensor among the `stored` names. One that is missing gets its usual form."""
    found = {}
    for tensor in architecture.dense.tensors.values():
        for public in tensor.public:
            forms = list(_forms(architecture.spec, tensor, public))
            found[public] = next((form for form in forms if form[0].name in stored), forms[0])
    return found


def cut_up(matrix: np.ndarray, pieces: list[StoredPiece]) -> Iterator[tuple[str, np.ndarray]]:
    """Give a tensor as its pieces, which are all of one size."""
    for piece, rows in zip(pieces, np.split(matrix, len(pieces)), strict=True):
        if piece.transposed:
            rows = np.ascontiguousarray(rows.reshape(piece.shape[0], -1, rows.shape[1]).mT)
        yield piece.name, rows.reshape(piece.shape)


def adapter_names(spec: Spec, public: str, base: Collection[str]) -> list[str]:
    """Name an adapter's matrix for the text model, and for the whole that the `base`'s files hold.

    Either class loads such a base, and PEFT and vLLM apply only the names that fit theirs.
    """
    own, *others = spellings_of(spec, public)

    def adapts_base(name: str) -> bool:
        path = name.removeprefix(PEFT_PREFIX).rpartition("lora_")[0].removesuffix("base_layer.")
        return any(stored.startswith(path) for stored in base)

    return [own, *filter(adapts_base, others)]


def spellings_of(spec: Spec, public: str) -> list[str]:
    """List the names that files may give a tensor, beginning with ours."""
    own = public.removeprefix(PEFT_PREFIX)
    prefix = public.removesuffix(own)
    return [public, *(prefix + own.replace(*pair, 1) for pair in spec.spellings if pair[0] in own)]


def _forms(spec: Spec, tensor: Tensor, public: str) -> Iterator[list[StoredPiece]]:
    shape = tensor.public_shape
    for name in spellings_of(spec, public):
        if tensor.holds_experts and spec.experts and spec.experts.transposed:
            count = spec.experts.count
            yield [StoredPiece(name, (count, shape[1], shape[0] // count), transposed=True)]
        elif tensor.holds_experts and spec.experts:
            count = spec.experts.count
            kinds = ["gate", "up"] if tensor.role == "gate_up" else ["down"]
            yield [StoredPiece(name, (count, shape[0] // count, shape[1]))]
            one, path = (shape[0] // count // len(kinds), shape[1]), name.rpartition(".")[0]
            yield [
                StoredPiece(f"{path}.{n}.{kind}_proj.weight", one)
                for n in range(count)
                for kind in kinds
            ]
        elif "taps" in tensor.axes:
            yield [StoredPiece(name, (shape[0], 1, shape[1]))]
        else:
            yield [StoredPiece(name, tensor.stored_shape or shape)]
