"""Methods that run inside each of vLLM's ranks: loading a segment, and reading values back."""

import ctypes
import mmap
from functools import cache
from typing import Any

import numpy as np
import torch
from vllm.config import set_current_vllm_config

from grpojax.worker import segment, vllm_cpu, vllm_gpt_oss, vllm_images, vllm_plugin, vllm_reading
from grpojax.worker.server import Probes
from grpojax.worker.vllm_experts import as_on_disk, keep_plain_kernels, name_through_adapters

vllm_plugin.register()  # Each rank imports this module before it builds the model.
vllm_cpu.allow_async_scheduling()
vllm_cpu.allow_sampling_masks()
vllm_cpu.mend_rotation()
vllm_images.bypass_processors()
keep_plain_kernels()


@cache
def tensors_of(path: str) -> dict[str, torch.Tensor]:
    """Map a segment once, as tensors that alias it."""
    image = segment.attach(path)
    if torch.cuda.is_available():
        _pin(image)
    types = {np.dtype(np.uint32): torch.float32, np.dtype(np.uint16): torch.bfloat16}
    return {
        n: torch.from_numpy(words).view(types[words.dtype])
        for n, words in segment.views(image).items()
    }


def _pin(image: mmap.mmap) -> None:
    """Let the GPU read the segment directly. Otherwise the driver copies it on the way."""
    torch.cuda.synchronize()  # It also gives this thread its context.
    address = ctypes.c_void_p(np.frombuffer(image, np.uint8).ctypes.data)
    register = ctypes.CDLL("libcuda.so.1").cuMemHostRegister_v2
    if error := register(address, ctypes.c_size_t(len(image)), 0):
        print(f"The weights' segment stays unpinned, which is slower: CUDA error {error}.")


class Extension:
    """vLLM mixes this into its worker class."""

    model_runner: Any
    vllm_config: Any
    reload_weights: Any

    def grpojax_mend_seeds(self) -> None:
        """See `allow_split_prefills`."""
        vllm_cpu.allow_split_prefills(self.model_runner)

    def grpojax_report_sets(self, is_wanted: bool) -> None:
        """Switch the sampler's masks on or off, in an engine that was started with them."""
        vllm_cpu.make_sampling_masks(self.model_runner)
        self.model_runner.sampler.return_sampling_mask = is_wanted

    def grpojax_load(self, path: str) -> None:
        """Copy a segment into the live parameters."""
        with set_current_vllm_config(self.vllm_config):
            config, tensors = self.vllm_config.model_config.hf_text_config, dict(tensors_of(path))
            model = vllm_images.named_as_in_files(self.model_runner.get_model())
            for name in tensors:
                if ".patch_embed" in name:  # A convolution, which is published as a matrix.
                    tensors[name] = tensors[name].view_as(model.get_parameter(name))
            name_through_adapters(model)
            self.reload_weights(weights_iterator=as_on_disk(tensors, config))
            vllm_gpt_oss.load_sinks(model, tensors)
            head = vllm_reading.plain(model.lm_head)
            vllm_cpu.repack(model, head if config.tie_word_embeddings else None)
        if torch.cuda.is_available():
            torch.cuda.synchronize()

    def grpojax_adapt_values(self) -> None:
        """Where Gemma 4's keys serve as values, vLLM copies the weights, but not the adapter."""
        model = self.model_runner.get_model()
        if not getattr(model.config, "attention_k_eq_v", False):
            return
        for layer in model.model.layers:
            fused: Any = getattr(layer.self_attn, "qkv_proj", None)
            if hasattr(fused, "lora_a_stacked") and not layer.self_attn.is_sliding:
                for _, of_keys, of_values in (fused.lora_a_stacked, fused.lora_b_stacked):
                    of_values.copy_(of_keys)

    def grpojax_read_back(self, probes: Probes) -> dict[str, list[float | None]]:
        """Read the probed places that this rank holds; the others give None."""
        model = vllm_images.named_as_in_files(self.model_runner.get_model())
        with torch.inference_mode():
            return vllm_reading.read_back(model, probes)
