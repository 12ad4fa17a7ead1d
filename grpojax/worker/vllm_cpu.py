"""Patches that have vLLM's CPU build behave as its GPU build does. Written against 0.32.

Each does nothing on a GPU. On a CPU it fails if vLLM no longer has what it patches.
"""

from functools import cache
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.outputs import SamplingMaskLists


@cache
def allow_async_scheduling() -> None:
    """Keep the CPU platform from switching asynchronous scheduling off.

    On GPUs vLLM queues a step before it has read the last one's tokens. A CPU gains nothing by
    that, but a run there then takes the same path through the scheduler, and through our code.
    """
    if not current_platform.is_cpu():
        return
    platform = type(current_platform)
    update = platform.check_and_update_config

    def keeping_the_choice(config: Any) -> None:
        chosen = config.scheduler_config.async_scheduling
        update(config)
        config.scheduler_config.async_scheduling = chosen

    platform.check_and_update_config = staticmethod(keeping_the_choice)


@cache
def mend_rotation() -> None:
    """The CPU's kernel turns interleaved pairs wrongly, and latent attention has such."""
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

    by_kernel = RotaryEmbedding.forward_cpu

    def rotate(rope: Any, *given: Any, **named: Any) -> Any:
        form = by_kernel if rope.is_neox_style else RotaryEmbedding.forward_native
        return form(rope, *given, **named)

    RotaryEmbedding.forward_cpu = rotate


def allow_split_prefills(runner: Any) -> None:
    """Let a CPU split the prefill of a seeded request.

    vLLM then rewinds the request's random generator, and only a GPU's can be rewound. Left as it
    is, the generator still gives the same numbers for the same batches. The second model runner
    has no generators.
    """
    if not current_platform.is_cpu() or runner.vllm_config.use_v2_model_runner:
        return
    keep_books = runner._bookkeeping_sync

    def without_generators(*given: Any, **named: Any) -> Any:
        with patch.object(runner.input_batch, "generators", {}):
            return keep_books(*given, **named)

    runner._bookkeeping_sync = without_generators


def allow_sampling_masks() -> None:
    """Lift the demand for the second model runner, which needs Triton. See the next function."""
    if current_platform.is_cpu():
        patch.object(VllmConfig, "_verify_sampling_replay_config", lambda _: None).start()


@cache
def make_sampling_masks(runner: Any) -> None:
    """Have the first model runner report each token's set as the second does: its finite logits."""
    if not current_platform.is_cpu() or runner.vllm_config.use_v2_model_runner:
        return
    sample_tokens, logprobs = runner.sample_tokens, []
    chooser = runner.sampler.topk_topp_sampler
    chooser.register_forward_hook(lambda _, __, result: logprobs.append(result[1]))

    def with_masks(*given: Any) -> Any:
        logprobs.clear()
        output = sample_tokens(*given)
        if logprobs and runner.sampler.return_sampling_mask:
            rows, ids = logprobs[0].isfinite().numpy().nonzero()
            masks = SamplingMaskLists(ids, np.searchsorted(rows, np.arange(len(logprobs[0]) + 1)))
            # Under asynchronous scheduling the output comes in a wrapper.
            getattr(output, "_model_runner_output", output).sampling_masks = masks
        return output

    runner.sample_tokens = with_masks


def repack(model: Any, tied_head: Any | None) -> None:
    """Renew the reordered copies that CPU kernels multiply by, which a reload leaves stale."""
    if not current_platform.is_cpu():
        return
    for layer in model.modules():
        if hasattr(layer, "w13_weight"):
            layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)
    if tied_head is not None:
        tied_head.quant_method.process_weights_after_loading(tied_head)


@cache
def packed_places(shape: torch.Size, dtype: torch.dtype, isa: str) -> torch.Tensor:
    """The CPU's kernel reorders each expert. Find how, by having it reorder the places' numbers."""
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import cpu_prepack_moe_weight

    numbers = torch.arange(shape.numel()).view(1, *shape)
    # bfloat16 holds one byte of a number exactly.
    digits = (
        cpu_prepack_moe_weight((numbers >> n & 255).to(dtype), isa).long() << n
        for n in (0, 8, 16, 24)
    )
    return torch.stack(list(digits)).sum(0).flatten().argsort()
