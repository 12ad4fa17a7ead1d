"""Which tensors a model has: each one's logical axes, its role, and its names on disk.

Parameters are flat dictionaries. They keep Hugging Face's layout, [out, in], so that loading and
publishing never transpose. The layers' tensors are stacked: `layers.mlp.up_proj.weight[3]` is
`model.layers.3.mlp.up_proj.weight`. Code that needs to know what a tensor is asks its `Tensor`.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Literal, TypeVar

import jax
import jax.numpy as jnp

from grpojax.models.blocks.block import Experts, Linear, Norm, Part, Values
from grpojax.models.ops import nf4
from grpojax.models.ops.numerics import Numerics
from grpojax.models.spec import Spec
from grpojax.models.stacks import Stack

T = TypeVar("T")
Params = dict[str, jax.Array]
PEFT_PREFIX = "base_model.model."
Role = Literal[
    "embedding", "head", "norm", "weight", "bias", "codes", "absmax", "lora_A", "lora_B",
    "values", "constant", "exact", "gate_up", "down", "exit_gate", "value_head", "score",
    "tower", "gate_up_A", "gate_up_B", "down_A", "down_B",
]  # fmt: skip
"""`weight` is a block's matrix. In 4 bits, `codes` and `absmax` stand in its place.
A `constant` gets no gradient and no decay. An `exact` one is float32 too, even in an engine.

`gate_up` and `down` hold the rows of all a layer's experts, one expert after another. Their
adapters are as PEFT has them: A is [experts × rank, in], and B is [out, rank × experts].
"""
_ADAPTERS = "_A", "_B"


@dataclass(frozen=True)
class Lora:
    """Low-rank adapters: W x + (alpha / rank) B A x on each target (arXiv 2106.09685)."""

    rank: int
    alpha: float
    targets: tuple[str, ...]

    @property
    def scale(self) -> float:
        """The factor on an adapter's output."""
        return self.alpha / self.rank


@dataclass(frozen=True)
class Tensor:
    """One entry of the parameter dictionaries.

    `part` names the block's part that a stacked tensor belongs to, and is None for any other.
    `public` has its Hugging Face or PEFT names: one for each layer, or just one. A packed weight
    has those of the matrix that it stands for. Files give a convolution its `stored_shape`.
    """

    shape: tuple[int, ...]
    axes: tuple[str, ...]
    dtype: str
    trainable: bool
    role: Role
    part: str | None
    public: tuple[str, ...]
    stored_shape: tuple[int, ...] | None = None

    @property
    def is_stacked(self) -> bool:
        """Whether its first axis runs over the layers."""
        return self.part is not None

    @property
    def is_adapter(self) -> bool:
        """Whether it is one of LoRA's matrices."""
        return self.role.endswith(_ADAPTERS)

    @property
    def holds_experts(self) -> bool:
        """Whether it has a matrix of every expert."""
        return self.role in ("gate_up", "down")

    @property
    def is_packed(self) -> bool:
        """Whether it holds a matrix in 4 bits, or its scales."""
        return self.role in ("codes", "absmax")

    @property
    def public_shape(self) -> tuple[int, ...]:
        """The shape under each of its public names."""
        return self.shape[self.is_stacked :]

    @property
    def nbytes(self) -> int:
        """The whole tensor's size."""
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize

    def copied_as(self, dtype: str) -> str:
        """Give its type in an engine or an export whose weights have `dtype`."""
        return self.dtype if self.role == "exact" else dtype


@dataclass(frozen=True)
class Architecture:
    """A spec, and the choices that a run makes on top of it."""

    spec: Spec
    numerics: Numerics = field(default_factory=Numerics)
    lora: Lora | None = None
    quantized: bool = False
    value_head: bool = False
    whole_base: bool = False
    """Whether frozen tensors are kept unsplit along `fsdp`, so that no pass gathers them."""
    frozen: bool = False
    """Whether nothing of it learns, as in a teacher or a reward model."""
    classifier: bool = False
    """Whether it has a head of one number, `score`, in place of the vocabulary's."""

    @property
    def dtype(self) -> str:
        """The type in which weights are multiplied."""
        return self.numerics.dtype

    @property
    def value_bytes(self) -> int:
        """The size of one value of that type."""
        return jnp.dtype(self.dtype).itemsize

    @property
    def base_is_frozen(self) -> bool:
        """Whether the model's own weights get no gradient."""
        return self.frozen or self.lora is not None

    @property
    def adapts_experts(self) -> bool:
        """Whether the experts have adapters."""
        return self.lora is not None and "experts" in self.lora.targets

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        """Every tensor. Trainable ones are float32; frozen ones have the compute type."""
        return dict([*self._stacked(), *self._unstacked(), *self._tower()])

    @cached_property
    def dense(self) -> "Architecture":
        """The same model with its weights unpacked, and without a value head."""
        return replace(self, quantized=False, value_head=False)

    def name_of(self, part: str | None, role: Role) -> str | None:
        """Find the tensor that has a role in a part, if there is one."""
        found = (name for name, t in self.tensors.items() if (t.part, t.role) == (part, role))
        return next(found, None)

    def reference_dtype(self, name: str) -> str:
        """Give the narrowest type in which a copy of a trained tensor computes as it does itself.

        Products round their weights anyway. A norm's weight or a bias may be used as it is, and
        an embedding is rounded only to the type of the values between products.
        """
        role = self.tensors[name].role
        if role == "embedding":
            return self.numerics.carried
        return "float32" if role in ("norm", "bias", "values") else self.dtype

    def policy(self, params: Params) -> Params:
        """Leave out the value head, which sampling and exports have no use for."""
        return {name: x for name, x in params.items() if self.tensors[name].role != "value_head"}

    def tower_of(self, params: Mapping[str, T]) -> dict[str, T]:
        """Keep the vision tower's alone."""
        return {name: x for name, x in params.items() if self.tensors[name].role == "tower"}

    def _tower(self) -> Iterator[tuple[str, Tensor]]:
        """Its matrices are split by their outputs, as the text model's are along `hidden`."""
        if not (tower := self.spec.tower):
            return
        dtype, path = "float32" if tower.trained else self.dtype, tower.names.layers
        tensor = partial(Tensor, dtype=dtype, trainable=tower.trained, role="tower")
        for part, shape in tower.layer_shapes():
            name, axes = f"{path}.{part}", ("layers", "hidden", "")[: len(shape) + 1]
            public = tuple(f"{path}.{n}.{part}" for n in range(tower.layers))
            yield name, tensor((tower.layers, *shape), axes, part=name, public=public)
        for name, stored in tower.other_shapes(self.spec.hidden):
            shape = (stored[0], math.prod(stored[1:]))[: len(stored)]
            axes, unlike = ("hidden", "")[: len(shape)], stored if stored != shape else None
            yield name, tensor(shape, axes, part=None, public=(name,), stored_shape=unlike)

    def _stacked(self) -> Iterator[tuple[str, Tensor]]:
        parts = ((stack, *item) for stack in self.spec.stacks for item in stack.parts().items())
        for stack, own, kind in parts:
            part = stack.prefix + own
            for suffix, role, axes in self._of_part(part, kind):
                peft = PEFT_PREFIX if role.endswith(_ADAPTERS) else ""
                public = tuple(f"{peft}model.layers.{n}.{own}{suffix}" for n in stack.layers)
                name = f"layers.{part}{suffix}"
                tensor = self._tensor(("layers", *axes), role, public, part, stack)
                if role == "weight" and self.quantized:
                    yield from _packed(name, tensor)
                else:
                    yield name, tensor

    def _of_part(self, part: str, kind: Part) -> Iterator[tuple[str, Role, tuple[str, ...]]]:
        if isinstance(kind, Norm):
            yield ".weight", "norm", (kind.axis,)
        elif isinstance(kind, Values):
            yield "", kind.role, kind.axes
        elif isinstance(kind, Experts):
            yield ".gate_up_proj", "gate_up", ("expert_rows", "hidden")
            yield ".down_proj", "down", ("expert_outputs", "expert_size")
            if self.adapts_experts:  # PEFT wraps the experts once for each matrix.
                yield ".base_layer.lora_A.weight", "gate_up_A", ("expert_ranks", "hidden")
                yield ".base_layer.lora_B.weight", "gate_up_B", ("expert_features", "expert_ranks")
                yield ".lora_A.weight", "down_A", ("expert_ranks", "expert_size")
                yield ".lora_B.weight", "down_B", ("hidden", "expert_ranks")
        else:
            yield from self._of_linear(part, kind)

    def _of_linear(self, part: str, kind: Linear) -> Iterator[tuple[str, Role, tuple[str, ...]]]:
        yield ".weight", "weight", (kind.outputs, kind.inputs)
        if kind.bias:
            yield ".bias", "bias", (kind.outputs,)
        if self.lora and lora_target(part) in self.lora.targets:
            yield ".lora_A.weight", "lora_A", ("rank", kind.inputs)
            yield ".lora_B.weight", "lora_B", (kind.outputs, "rank")

    def _unstacked(self) -> Iterator[tuple[str, Tensor]]:
        spec, has_head = self.spec, not (self.spec.tied or self.classifier)
        table: list[tuple[bool, str, str, Role, tuple[str, ...]]] = [
            (True, "model.", "embed_tokens.weight", "embedding", ("vocabulary", "hidden")),
            (True, "model.", "norm.weight", "norm", ("hidden",)),
            (has_head, "", "lm_head.weight", "head", ("vocabulary", "hidden")),
            (self.classifier, "", "score.weight", "score", ("one", "hidden")),
            (spec.looped, "model.", "early_exit_gate.weight", "exit_gate", ("one", "hidden")),
            (spec.looped, "model.", "early_exit_gate.bias", "exit_gate", ("one",)),
            (self.value_head, "", "value_head.weight", "value_head", ("one", "hidden")),
            (self.value_head, "", "value_head.bias", "value_head", ("one",)),
        ]
        if spec.layer_input:
            rows, columns = ("layer_inputs", "hidden"), ("vocabulary", "layer_inputs")
            table += [
                (True, "model.", "embed_tokens_per_layer.weight", "embedding", columns),
                (True, "model.", "per_layer_model_projection.weight", "values", rows),
                (True, "model.", "per_layer_projection_norm.weight", "norm", ("layer_input",)),
            ]
        for is_there, prefix, name, role, axes in table:
            if is_there:
                yield name, self._tensor(axes, role, (prefix + name,))

    def _tensor(
        self,
        axes: tuple[str, ...],
        role: Role,
        public: tuple[str, ...],
        part: str | None = None,
        stack: Stack | None = None,
    ) -> Tensor:
        sizes = self.spec.sizes(stack) | {"rank": self.lora.rank if self.lora else 0}
        sizes["expert_ranks"] = sizes["experts"] * sizes["rank"]
        is_added = role.endswith((*_ADAPTERS, "value_head", "score")) and not self.frozen
        trainable = is_added or not (
            self.base_is_frozen or role in ("exit_gate", "constant", "exact")
        )
        dtype = "float32" if trainable or role == "exact" else self.dtype
        return Tensor(
            tuple(sizes[axis] for axis in axes), axes, dtype, trainable, role, part, public
        )


def lora_target(part: str) -> str:
    """Give the name by which PEFT and the config choose a part: the last of its path."""
    return part.rpartition(".")[2]


def _packed(name: str, matrix: Tensor) -> Iterator[tuple[str, Tensor]]:
    layers, outputs, inputs = matrix.shape
    frozen, blocks = replace(matrix, trainable=False), math.ceil(outputs * inputs / nf4.BLOCK)
    codes = replace(frozen, shape=(layers, outputs, inputs // 2), dtype="uint8", role="codes")
    yield f"{name}.codes", codes
    scales = replace(frozen, shape=(layers, blocks), axes=("layers", "blocks"), dtype="float32")
    yield f"{name}.absmax", replace(scales, role="absmax")
