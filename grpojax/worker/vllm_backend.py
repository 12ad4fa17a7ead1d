"""vLLM as a backend. It uses only calls that both 0.32 and 0.35 have."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

from grpojax.worker import progress, vllm_plugin
from grpojax.worker.server import Output, Probes, Tell

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


class VllmBackend:
    """An engine that starts on random weights, and so can only ever sample what was published."""

    def __init__(
        self,
        folder: str,
        stop_ids: list[int],
        lora: dict | None,
        options: dict[str, Any],
        stop_strings: tuple[list[str], str] | None = None,
    ) -> None:
        self._stop_ids, self._lora = stop_ids, lora
        self._adapter: LoRARequest | None = None
        if lora:
            rank = next((rank for rank in _LORA_RANKS if rank >= lora["r"]), lora["r"])
            options = {"enable_lora": True, "max_loras": 1, "max_lora_rank": rank, **options}
        self._stop = stop_strings[0] if stop_strings else []
        if stop_strings:
            options = {"tokenizer": _bare_tokenizer(stop_strings[1]), **options}
        self._sleeps = options.get("enable_sleep_mode", False)
        vllm_plugin.register()
        self.llm = LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=not stop_strings,
            generation_config="vllm",
            logprobs_mode="processed_logprobs",
            worker_extension_cls="grpojax.worker.vllm_extension.Extension",
            **{"enable_prefix_caching": True, "disable_log_stats": True, **options},
        )
        self.slots = self._sequences_so_far = 0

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

    def generate(self, requests: list[dict], sampling: dict, tell: Tell) -> list[list[Output]]:
        """Submit all in a fixed order to an empty prefix cache, which makes it repeatable."""
        self._forget_prefixes()
        limit, prompts, own = sampling["max_new_tokens"], [], []
        for request in requests:
            for seed, earlier in zip_longest(request["seeds"], request["earlier"], fillvalue=()):
                ids = np.concatenate([request["prompt"], earlier]).astype(np.int32)
                room = min(sampling["slice_tokens"] or limit, limit - len(earlier))
                prompts.append({"prompt_token_ids": ids.tolist()})
                own.append({"seed": seed, "max_tokens": room})
        shared = {
            "temperature": sampling["temperature"],
            "top_p": sampling["top_p"],
            "top_k": sampling["top_k"] or 0,
            "stop_token_ids": self._stop_ids,
            "logprobs": 0,
            "flat_logprobs": True,  # Lists of numbers, and not a dictionary for each token.
            "stop": self._stop,
            "detokenize": bool(self._stop),
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
        }
        settings = [SamplingParams(**one, **shared) for one in own]
        groups = _Groups([len(r["seeds"]) for r in requests], self._sequences_so_far, tell)
        self._sequences_so_far += len(prompts)
        with groups.watching(self.llm.llm_engine.output_processor):
            self.llm.generate(prompts, settings, lora_request=self._adapter, use_tqdm=False)
        # vLLM has no fixed slots. Each step could have been as full as the fullest.
        self.slots += len(groups.batches) * max(groups.batches)
        return groups.whole()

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

    def _forget_prefixes(self) -> None:
        if not self.llm.reset_prefix_cache():
            raise RuntimeError("vLLM could not drop its prefix cache.")


class _Groups:
    """Collects sequences as they end. vLLM numbers them in order, here from `first`."""

    def __init__(self, sizes: list[int], first: int, tell: Tell) -> None:
        self.batches: list[int] = []
        self._sizes, self._tell = sizes, tell
        places = ((index, member) for index, size in enumerate(sizes) for member in range(size))
        self._places = dict(enumerate(places, first))
        self._ended: list[dict[int, Output]] = [{} for _ in sizes]

    @contextmanager
    def watching(self, processor: Any) -> Iterator[None]:
        """Each of vLLM's steps hands its new tokens to this object. Only tokens are progress."""
        process = processor.process_outputs

        def noting(outputs: list[Any], *rest: Any, **named: Any) -> Any:
            if outputs:
                progress.note()
                self.batches.append(len(outputs))
            processed = process(outputs, *rest, **named)
            for ended in (one for one in processed.request_outputs if one.finished):
                index, member = self._places[int(ended.request_id)]
                self._ended[index][member] = _as_arrays(ended.outputs[0])
                if len(self._ended[index]) == self._sizes[index]:
                    self._tell(index, self._group(index))
            return processed

        processor.process_outputs = noting
        try:
            yield
        finally:
            processor.process_outputs = process

    def whole(self) -> list[list[Output]]:
        """Give every request's completions."""
        return list(map(self._group, range(len(self._sizes))))

    def _group(self, index: int) -> list[Output]:
        return [self._ended[index][member] for member in range(self._sizes[index])]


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


def _as_arrays(output: Any) -> Output:
    """Each position's entries begin with the token that was sampled there."""
    ids, flat = np.array(output.token_ids, np.int32), output.logprobs
    first = np.asarray(flat.start_indices, np.int64)
    if not np.array_equal(np.asarray(flat.token_ids)[first], ids):
        raise RuntimeError("vLLM's log-probabilities are not those of the sampled tokens.")
    return Output(ids, np.asarray(flat.logprobs, np.float32)[first], output.finish_reason)
