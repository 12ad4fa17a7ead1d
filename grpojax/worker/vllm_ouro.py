"""Ouro (arXiv 2510.25741) for vLLM, built from its tensor-parallel Llama parts.

The loop count is fixed when the model is built and nothing branches on data, so that the forward
pass can be compiled and captured in a CUDA graph.
"""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import nn
from vllm.compilation.decorators import support_torch_compile
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.interfaces import SupportsLoRA
from vllm.model_executor.models.llama import LlamaDecoderLayer, LlamaForCausalLM, LlamaModel
from vllm.model_executor.models.utils import AutoWeightsLoader, maybe_prefix


class OuroLayer(LlamaDecoderLayer):
    """One set of weights with sandwich norms, and a paged KV cache for each loop."""

    def __init__(self, vllm_config: VllmConfig, prefix: str, index: int) -> None:
        super().__init__(vllm_config, f"{prefix}.{index}")
        config, attention = vllm_config.model_config.hf_config, self.self_attn
        self.input_layernorm_2 = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm_2 = RMSNorm(config.hidden_size, config.rms_norm_eps)
        # vLLM gives a cache to each attention layer, told apart by the number in its name.
        self.later_loops = nn.ModuleList(
            type(attention.attn)(
                attention.num_heads,
                attention.head_dim,
                attention.scaling,
                num_kv_heads=attention.num_kv_heads,
                cache_config=vllm_config.cache_config,
                quant_config=vllm_config.quant_config,
                prefix=f"{prefix}.{loop * config.num_hidden_layers + index}.self_attn.attn",
            )
            for loop in range(1, getattr(config, "total_ut_steps", 4))
        )

    def forward(self, positions: torch.Tensor, hidden: torch.Tensor, loop: int) -> torch.Tensor:
        """Run the layer for one loop."""
        attention = self.self_attn
        qkv, _ = attention.qkv_proj(self.input_layernorm(hidden))
        q, k, v = qkv.split([attention.q_size, attention.kv_size, attention.kv_size], dim=-1)
        q, k = attention.rotary_emb(positions, q, k)
        paged = self.later_loops[loop - 1] if loop else attention.attn
        hidden = hidden + self.input_layernorm_2(attention.o_proj(paged(q, k, v))[0])
        return hidden + self.post_attention_layernorm_2(
            self.mlp(self.post_attention_layernorm(hidden))
        )


@support_torch_compile(dynamic_arg_dims={"input_ids": 0, "positions": 0, "inputs_embeds": 0})
class OuroModel(nn.Module):
    """The looped stack. The exit gate is held but not used: every token takes all the loops."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        if getattr(config, "early_exit_threshold", None) not in (None, 1):
            raise ValueError("early_exit_threshold is not implemented: it must be 1.")
        self.loops = getattr(config, "total_ut_steps", 4)
        self.embed_tokens = VocabParallelEmbedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(
            OuroLayer(vllm_config, f"{prefix}.layers", index)
            for index in range(config.num_hidden_layers)
        )
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.early_exit_gate = nn.Linear(config.hidden_size, 1)

    def forward(
        self,
        input_ids: torch.Tensor | None,
        positions: torch.Tensor,
        inputs_embeds: torch.Tensor | None,
    ) -> torch.Tensor:
        """Give the hidden states after the last loop."""
        hidden = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        for loop in range(self.loops):
            for layer in self.layers:
                hidden = layer(positions, hidden, loop)
            hidden = self.norm(hidden)
        return hidden


class OuroForCausalLM(nn.Module, SupportsLoRA):
    """The model as vLLM's runner sees it."""

    hf_to_vllm_mapper = LlamaModel.hf_to_vllm_mapper
    packed_modules_mapping = LlamaForCausalLM.packed_modules_mapping
    embedding_modules: ClassVar = LlamaForCausalLM.embedding_modules

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = config = vllm_config.model_config.hf_config
        self.model = OuroModel(vllm_config=vllm_config, prefix=maybe_prefix(prefix, "model"))
        self.lm_head = ParallelLMHead(
            config.vocab_size, config.hidden_size, prefix=maybe_prefix(prefix, "lm_head")
        )
        if config.tie_word_embeddings:
            self.lm_head = self.lm_head.tie_weights(self.model.embed_tokens)
        self.logits_processor = LogitsProcessor(config.vocab_size)

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        """Look up embeddings."""
        return self.model.embed_tokens(input_ids)

    def forward(
        self,
        input_ids: torch.Tensor | None,
        positions: torch.Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Give the hidden states."""
        return self.model(input_ids, positions, inputs_embeds)

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor | None:
        """Apply the output head."""
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
        """Load tensors that have their Hugging Face names."""
        return set(AutoWeightsLoader(self).load_weights(weights, mapper=self.hf_to_vllm_mapper))
