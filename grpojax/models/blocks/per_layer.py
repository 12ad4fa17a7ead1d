"""The blocks with which a layer of Gemma 4 ends."""

from dataclasses import dataclass

import jax

from grpojax.models.blocks.block import Context, Linear, Modules, Norm, Parts, Values


@dataclass(frozen=True)
class LayerInput:
    """Adds the layer's own embedding of each token, behind a gate."""

    def parts(self) -> Parts:
        """Declare the parts."""
        return {
            "per_layer_input_gate": Linear("layer_input", "hidden"),
            "per_layer_projection": Linear("hidden", "layer_input"),
            "post_per_layer_input_norm": Norm(),
        }

    def __call__(self, modules: Modules, h_RTD: jax.Array, context: Context) -> jax.Array:
        gate, projection, norm = (modules[name] for name in self.parts())
        return norm(projection(jax.nn.gelu(gate(h_RTD)) * context.layer_input))


@dataclass(frozen=True)
class LayerScale:
    """Multiplies by a constant. Unlike any other block's, its result replaces the hidden states."""

    def parts(self) -> Parts:
        """Declare the parts."""
        return {"layer_scalar": Values(("one",), "constant")}

    def __call__(self, modules: Modules, h_RTD: jax.Array, context: Context) -> jax.Array:
        return h_RTD * modules["layer_scalar"]().astype(h_RTD.dtype)
