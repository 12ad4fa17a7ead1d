"""`rollout.vllm` goes to `vllm.LLM` as it stands, so nothing in it may overrule the plan."""

import ast
import difflib
import subprocess
from pathlib import Path

from grpojax.config.schema import Config
from grpojax.errors import Refusal
from grpojax.placement.installs import interpreter
from grpojax.placement.layouts import Placement
from grpojax.runtime.python_text import syntax_tree

_PLANNED_BY = {
    "dtype": "model.dtype",
    "kv_cache_dtype": "rollout.kv_cache",
    "enable_sleep_mode": "rollout.sleep",
    "enable_lora": "model.lora",
    "enable_return_routed_experts": "algorithm.routing_replay",
    "return_sampling_mask": "rollout.top_p",
    "tensor_parallel_size": "rollout.tensor_parallel",
    **dict.fromkeys(
        ["pipeline_parallel_size", "data_parallel_size", "prefill_context_parallel_size"],
        "rollout.devices",
    ),
}
"""Options that the plan decides, each with the key that it goes by."""
_FIXED = (
    *("model", "model_weights", "hf_config_path", "hf_overrides", "disable_sliding_window"),
    *("load_format", "quantization", "quantization_config", "worker_extension_cls"),
    *("tokenizer", "skip_tokenizer_init", "generation_config", "override_generation_config"),
    *("logprobs_mode", "logits_processors", "mm_device_do_normalize"),
)
"""Options with which vLLM would sample another policy than the learner's."""
_FIND_VLLM = "import importlib.util as u; print(u.find_spec('vllm').origin)"


def check_against(config: Config, placement: Placement) -> None:
    """Refuse the options that would change the policy, the devices or vLLM's share of them."""
    options = config.rollout.vllm
    for name in options:
        if name in _PLANNED_BY or name in _FIXED:
            remedy = f" Set {_PLANNED_BY[name]}." if name in _PLANNED_BY else ""
            raise Refusal(
                f"rollout.vllm.{name} is set by grpojax, and cannot be changed there.{remedy}"
            )
    if placement.engine != "vllm":
        return
    if config.rollout.most_candidates and options.get("enable_batch_sharded_sampling"):
        raise Refusal(
            "rollout.vllm.enable_batch_sharded_sampling loses the sets that rollout.top_p and "
            "rollout.top_k need. Leave the option out."
        )
    sizing: list[str] = [
        name for name in ("kv_cache_memory_bytes", "num_gpu_blocks_override") if name in options
    ]
    if options.get("gpu_memory_utilization", placement.engine_share) != placement.engine_share:
        sizing.append("gpu_memory_utilization")
    if sizing and placement.trainer:
        raise Refusal(
            f"rollout.vllm.{sizing[0]}: the plan gives vLLM {placement.engine_share:g} of each "
            "GPU. Leave the option out. Beside the trainer, rollout.memory_share sets that."
        )
    check_length(config, 1, config.rollout.max_new_tokens)


def check_length(config: Config, prompt_tokens: int, new_tokens: int) -> None:
    """Refuse a `max_model_len` at which vLLM would cut completions short, as if at their limit."""
    needed = prompt_tokens + new_tokens
    stated = config.rollout.vllm.get("max_model_len", needed)
    if not isinstance(stated, int) or stated < needed:
        raise Refusal(
            f"rollout.vllm.max_model_len is {stated!r}, but a prompt and its {new_tokens} new "
            f"tokens need {needed} or more. Leave the option out, or lower max_new_tokens."
        )


def check_names(config: Config) -> None:
    """Refuse an option that the installed vLLM lacks. Its source is read, as importing is slow."""
    if not config.rollout.vllm:
        return
    command = interpreter(config.rollout.python)
    package = Path(subprocess.check_output([*command, "-c", _FIND_VLLM], text=True).strip()).parent
    known = _keywords(package / "engine/arg_utils.py", "EngineArgs")
    known += _keywords(package / "entrypoints/llm.py", "LLM")
    for name in config.rollout.vllm:
        if name not in known:
            hints = "".join(
                f" Did you mean {x}?" for x in difflib.get_close_matches(name, known, 1)
            )
            raise Refusal(f"rollout.vllm.{name}: vLLM has no such option.{hints}")


def _keywords(file: Path, name: str) -> list[str]:
    """List what a class is built with: its fields as a dataclass, and its `__init__`'s keywords."""
    top = syntax_tree(file.read_bytes()).body
    classes = (node for node in top if isinstance(node, ast.ClassDef))
    found = []
    for node in next(one for one in classes if one.name == name).body:
        if isinstance(node, ast.AnnAssign):
            found.append(ast.unparse(node.target))
        elif isinstance(node, ast.FunctionDef) and node.name == "__init__":
            found += [argument.arg for argument in node.args.kwonlyargs]
    return found
