"""Tells vLLM and transformers about Ouro. vLLM also finds this through an entry point."""

from transformers import AutoConfig, LlamaConfig


class OuroConfig(LlamaConfig):
    """Ouro's fields are Llama's and `total_ut_steps`, so no code from the hub has to run."""

    model_type = "ouro"


def register() -> None:
    """Register the model by name, so that it is imported only when it is used."""
    from vllm import ModelRegistry

    AutoConfig.register("ouro", OuroConfig, exist_ok=True)
    if "OuroForCausalLM" not in ModelRegistry.get_supported_archs():
        ModelRegistry.register_model("OuroForCausalLM", "grpojax.worker.vllm_ouro:OuroForCausalLM")
