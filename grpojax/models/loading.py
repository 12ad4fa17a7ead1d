"""From safetensors files to sharded parameters, one device's shard at a time."""

import json
from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from jax.sharding import Mesh

from grpojax.errors import Refusal
from grpojax.models.folder import Weights
from grpojax.models.ops import nf4
from grpojax.models.sharding import shardings
from grpojax.models.storage import StoredPiece, layout_of, spellings_of
from grpojax.models.tensors import Architecture, Params, Tensor

QUANT_STATE = ".quant_state.bitsandbytes__nf4"
_BESIDE_CODES = (QUANT_STATE, ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")


def join_pieces(architecture: Architecture, weights: Weights) -> None:
    """Have every tensor answer under its public name, however it is stored."""
    layout = layout_of(architecture, weights.shapes)
    for tensor in architecture.dense.tensors.values():
        for name in tensor.public:
            if tensor.is_adapter:
                for other in spellings_of(architecture.spec, name)[1:]:
                    weights.forget_copy(other, name)
            pieces = layout[name]
            if pieces[0].transposed and pieces[0].name not in weights.shapes:
                pieces = pieces[0].in_mxfp4()
            is_plain = pieces == [StoredPiece(name, tensor.public_shape)]
            if not is_plain and pieces[0].name in weights.shapes:
                weights.join(name, tensor.public_shape, pieces)


def check_weights(architecture: Architecture, weights: Weights, with_adapter: bool) -> None:
    """Refuse files that lack a tensor, or have one that is misshapen or unknown."""
    wanted: dict[str, tuple[int, ...]] = {}
    for tensor in architecture.dense.tensors.values():
        is_new = (
            tensor.role == "score" and tensor.trainable and "score.weight" not in weights.shapes
        )
        if not is_new and (with_adapter or not tensor.is_adapter):
            wanted |= dict.fromkeys(tensor.public, tensor.public_shape)
    matrices = (t for t in architecture.dense.tensors.values() if t.role == "weight")
    packed = {n for t in matrices for n in t.public if n + QUANT_STATE in weights.shapes}
    known = {*wanted, *(name + suffix for name in packed for suffix in _BESIDE_CODES)}
    for name, shape in wanted.items():
        if name not in weights.shapes:
            raise Refusal(f"The model's files lack the tensor {name}.")
        found = weights.shapes[name]
        if name + QUANT_STATE in weights.shapes:
            if name not in packed:
                raise Refusal(
                    f"{name} is stored in 4 bits, which only the layers' matrices may be."
                )
            state = _quant_state(weights, name)
            found = tuple(state["shape"])
            if state["blocksize"] != nf4.BLOCK:
                raise Refusal(f"{name}: NF4 blocks of {state['blocksize']} are not implemented.")
        if found != shape:
            raise Refusal(f"{name} has the shape {found}, but the config makes it {shape}.")
    for name in weights.shapes:
        is_harmless = name == "lm_head.weight" or name.endswith("rotary_emb.inv_freq")
        if not (name in known or is_harmless or name.startswith(architecture.spec.unused)):
            raise Refusal(f"The model's files hold {name}, which is not implemented.")


def load(
    architecture: Architecture,
    weights: Weights,
    mesh: Mesh,
    seed: int = 0,
    wanted: Callable[[str], bool] = lambda _: True,
) -> Params:
    """Load the wanted tensors. Adapters and heads of one number that the files lack start fresh."""
    reader = _Reader(weights, seed)
    places = shardings(architecture, mesh)
    return {
        name: jax.make_array_from_callback(
            tensor.shape, places[name], partial(reader.shard, tensor)
        ).block_until_ready()
        for name, tensor in architecture.tensors.items()
        if wanted(name)
    }


def _quant_state(weights: Weights, name: str) -> dict:
    return dict(json.loads(weights.read(name + QUANT_STATE).tobytes()))


class _Reader:
    def __init__(self, weights: Weights, seed: int) -> None:
        self._weights, self._seed = weights, seed
        self._packed: dict[str, dict[str, np.ndarray]] = {}

    def shard(self, tensor: Tensor, index: tuple[slice, ...] | None) -> np.ndarray:
        spans = zip(index or (), tensor.shape, strict=True)
        index = tuple(slice(*part.indices(length)[:2]) for part, length in spans)
        shard = np.empty([part.stop - part.start for part in index], tensor.dtype)
        layers = shard if tensor.is_stacked else shard[None]
        for layer, name in enumerate(tensor.public):
            layers[layer] = self._part(name, tensor, index[tensor.is_stacked :])
        return shard

    def _part(self, name: str, tensor: Tensor, index: tuple[slice, ...]) -> np.ndarray:
        shape = tensor.public_shape
        if tensor.is_packed:
            return self._quantized(name, tensor)[tensor.role].reshape(shape)[index]
        if name + QUANT_STATE in self._weights.shapes:
            raise Refusal("This checkpoint is in 4 bits. Set model.quantize=nf4 and model.lora.")
        if name in self._weights.shapes:
            return self._weights.read(name, index)
        if tensor.role.endswith("_A"):  # Uniform within 1 / sqrt(inputs), as PEFT starts it.
            draws = np.random.default_rng([self._seed, *name.encode()])
            return (draws.uniform(-1, 1, shape) / np.sqrt(shape[1]))[index]
        assert tensor.is_adapter or tensor.role in ("value_head", "score"), name
        return np.zeros(shape)[index]

    def _quantized(self, name: str, tensor: Tensor) -> dict[str, np.ndarray]:
        """Give a matrix in NF4. One projection's layers are remembered, for its other shards."""
        if name not in self._packed:
            if name == tensor.public[0]:
                self._packed.clear()
            read = self._weights.read
            if name + QUANT_STATE not in self._weights.shapes:
                codes, absmax = jax.device_get(nf4.quantize(read(name)))
            else:
                codes, absmax = read(name), read(f"{name}.absmax")
                if block := (state := _quant_state(self._weights, name)).get("nested_blocksize"):
                    scales = read(f"{name}.nested_absmax").repeat(block)[: absmax.size]
                    levels = read(f"{name}.nested_quant_map")[absmax]
                    absmax = levels * scales + np.float32(state["nested_offset"])
            self._packed[name] = {"codes": codes, "absmax": absmax}
        return self._packed[name]
