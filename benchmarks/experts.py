"""The operations that XLA counts for 128 experts, forward and backward, over the active ones'.

python -m benchmarks.experts [--h100]

The shapes are Qwen3-30B-A3B's on a full micro-batch. `--h100` needs the `compile` extra, and no
GPU. The compiler counts a loop's body once, so a turn's cost is taken as the difference between
two turns and one. It is then counted for as many turns as the worst routing takes.
"""

import argparse
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import jax
from jaxlib import _jax

from grpojax.models.ops.backend import Backend
from grpojax.models.ops.experts import Blocking, through_experts
from grpojax.planning.compiling import absent_devices
from grpojax.planning.gpus import KINDS

EXPERTS, CHOICES, HIDDEN, SIZE = 128, 8, 2048, 768


def over_active(tokens: int, backend: Backend, device: Any) -> float:
    """Give the ratio for a row of so many tokens."""
    sizes = Blocking(tokens, CHOICES, EXPERTS, backend, learn=True)
    place = jax.sharding.SingleDeviceSharding(device)
    inputs = [
        jax.ShapeDtypeStruct(shape, dtype, sharding=place)
        for shape, dtype in [
            ((tokens, CHOICES), "int32"),
            ((tokens, HIDDEN), backend.carried),
            ((tokens, CHOICES), "float32"),
            ((EXPERTS, 2 * SIZE, HIDDEN), backend.dtype),
            ((EXPERTS, HIDDEN, SIZE), backend.dtype),
        ]
    ]

    def operations(turns: int) -> float:
        def unrolled(_: Any, __: Any, body: Callable[..., Any], carried: Any) -> Any:
            for turn in range(turns):
                carried = body(*jax.lax.optimization_barrier((turn, carried)))
            return jax.lax.optimization_barrier(carried)

        def both_passes(chosen: jax.Array, *rest: jax.Array) -> Any:
            y, backward = jax.vjp(lambda x, *own: through_experts(sizes, x, chosen, *own, 0), *rest)
            return y, backward(y)

        with patch.object(jax.lax, "fori_loop", unrolled):
            compiled: Any = jax.jit(both_passes).lower(*inputs).compile()
        # An absent device cannot analyse its own program, so the CPU's client does.
        [module] = compiled.runtime_executable().hlo_modules()
        return float(_jax.hlo_module_cost_analysis(jax.devices("cpu")[0].client, module)["flops"])

    one, two = operations(1), operations(2)
    active = 3 * 2 * tokens * CHOICES * 3 * SIZE * HIDDEN
    return (one + (two - one) * (sizes.most_turns - 1)) / active


def main() -> None:
    """Print the ratio."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--h100", action="store_true")
    if parser.parse_args().h100:
        ratio = over_active(16_384, Backend("bfloat16"), absent_devices(KINDS["H100"], 1)[0])
    else:
        ratio = over_active(1536, Backend(on_cpus=True), jax.devices("cpu")[0])
    print(f"{ratio:.3f}")


if __name__ == "__main__":
    main()
