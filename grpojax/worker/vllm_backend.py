"""vLLM as a backend. It uses only calls that every release from 0.32 to 0.36 has."""

import json
import tempfile
from pathlib import Path
from typing import Any

from vllm import LLM
from vllm.lora.request import LoRARequest

from grpojax.worker import vllm_cpu, vllm_images, vllm_plugin
from grpojax.worker.server import Probes
from grpojax.worker.vllm_batch import VllmBatch

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


class VllmBackend:
    """An engine that starts on random weights, and so can only ever sample what was published."""

    def __init__(
        self,
        folder: str,
        stop_ids: list[int],
        lora: dict | None,
        options: dict[str, Any],
        tokenizer_file: str | None = None,
    ) -> None:
        self._stop_ids, self._lora = stop_ids, lora
        self._adapter: LoRARequest | None = None
        if lora:
            rank = next((rank for rank in _LORA_RANKS if rank >= lora["r"]), lora["r"])
            options = {"enable_lora": True, "max_loras": 1, "max_lora_rank": rank, **options}
        if tokenizer_file:  # Only stop strings use it.
            options = {"tokenizer": _bare_tokenizer(tokenizer_file), **options}
        self._sleeps = options.get("enable_sleep_mode", False)
        self._can_report_sets = options.get("return_sampling_mask", False)
        vllm_plugin.register()
        vllm_images.bypass_processors()
        vllm_cpu.allow_sampling_masks()
        vllm_cpu.allow_async_scheduling()
        self.llm = LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=not tokenizer_file,
            generation_config="vllm",
            logprobs_mode="processed_logprobs",
            worker_extension_cls="grpojax.worker.vllm_extension.Extension",
            **{"enable_prefix_caching": True, "disable_log_stats": True, **options},
        )
        self.llm.collective_rpc("grpojax_mend_seeds")

    def load(self, kind: str, path: str) -> None:
        """Reload the weights in place, or replace the adapter."""
        if kind == "full":
            self.llm.collective_rpc("grpojax_load", args=(path,))
        else:
            self._replace_adapter(path)
        self._forget_prefixes()

    def read_back(self, probes: Probes) -> dict[str, list[float | None]]:
        """Ask every rank; a place's value comes from the ranks that hold it, if they agree."""
        ranks = self.llm.collective_rpc("grpojax_read_back", args=(dict(probes),))
        return {
            name: [_agreed(values) for values in zip(*(rank[name] for rank in ranks), strict=True)]
            for name in probes
        }

    def open(self, sampling: dict) -> VllmBatch:
        """Begin on an empty prefix cache, so that the same requests give the same bits."""
        self._forget_prefixes()
        if self._can_report_sets:
            # While it reports sets, vLLM refuses what validation asks for: greed, or no top-k.
            self.llm.llm_engine.model_config.return_sampling_mask = bool(sampling["set_width"])
            self.llm.collective_rpc("grpojax_report_sets", args=(bool(sampling["set_width"]),))
        shared = {
            "temperature": sampling["temperature"],
            "top_p": sampling["top_p"],
            "top_k": sampling["top_k"] or 0,
            "stop_token_ids": self._stop_ids,
            "logprobs": 0,
            "flat_logprobs": True,  # Lists of numbers, and not a dictionary for each token.
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
        }
        return VllmBatch(
            self.llm, self._adapter, sampling["max_new_tokens"], shared, sampling["set_width"]
        )

    def sleep(self) -> bool:
        """Drop the cache and the weights. Under LoRA the weights wait in host memory instead."""
        if self._sleeps:
            self.llm.sleep(level=1 if self._lora else 2)
        return bool(self._lora)

    def wake(self) -> None:
        """Allocate again, at the same addresses."""
        if self._sleeps:
            self.llm.wake_up()

    def _replace_adapter(self, path: str) -> None:
        """Show the segment to vLLM as a PEFT folder, under an id that it has not seen."""
        folder = Path(tempfile.gettempdir(), "adapter")  # The guard gives each worker its own.
        if self._adapter:
            self.llm.llm_engine.remove_lora(self._adapter.lora_int_id)
        else:
            folder.mkdir()
            (folder / "adapter_config.json").write_text(json.dumps(self._lora))
            (folder / "adapter_model.safetensors").symlink_to(path)
        number = self._adapter.lora_int_id + 1 if self._adapter else 1
        self._adapter = LoRARequest(f"policy-{number}", number, str(folder))
        self.llm.llm_engine.add_lora(self._adapter)
        self.llm.collective_rpc("grpojax_adapt_values")

    def _forget_prefixes(self) -> None:
        self.llm.llm_engine.reset_encoder_cache()  # It holds the tower's output, by image.
        if not self.llm.reset_prefix_cache():
            raise RuntimeError("vLLM could not drop its prefix cache.")


def _bare_tokenizer(file: str) -> str:
    """Show vLLM `tokenizer.json` alone, so that it adds no stop token and runs no model's code."""
    folder = Path(tempfile.mkdtemp())
    (folder / "tokenizer.json").symlink_to(file)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


def _agreed(values: tuple[float | None, ...]) -> float | None:
    found = set(values) - {None}
    return found.pop() if len(found) == 1 else None
