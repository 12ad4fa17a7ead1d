"""vLLM's running batch, driven one step at a time."""

from collections.abc import Iterable, Mapping
from itertools import chain, zip_longest
from operator import contains
from typing import Any
from unittest.mock import patch

import numpy as np
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind

from grpojax.worker import progress
from grpojax.worker.batching import Output, room_for
from grpojax.worker.vllm_images import image_fields


class VllmBatch:
    """A later turn is a new request, whose beginning vLLM finds in its prefix cache.

    `shared` are the arguments of `SamplingParams` that all completions have in common. With a
    `set_width`, vLLM must be reporting its sampling masks.
    """

    def __init__(
        self,
        llm: LLM,
        adapter: LoRARequest | None,
        limit: int,
        shared: Mapping[str, Any],
        set_width: int,
    ) -> None:
        self._llm, self._adapter, self._limit, self._shared = llm, adapter, limit, shared
        self._set_width = set_width
        self.slots = self._steps = self._fullest = self._unfinished = 0

    @property
    def is_busy(self) -> bool:
        """Whether a completion has yet to end."""
        return self._unfinished > 0

    def add(self, request: Mapping[str, Any]) -> None:
        """Queue each completion as a sequence of its own."""
        engine, stop, media = self._llm.llm_engine, list(request["stop"]), request["media"]
        shared = {**self._shared, "stop": stop, "detokenize": bool(stop)}
        shared["output_kind"] = RequestOutputKind.FINAL_ONLY
        fields = image_fields(media, engine.model_config) if media else {"type": "token"}
        each = request["numbers"], request["seeds"], request["earlier"]
        for number, seed, earlier in zip_longest(*each, fillvalue=()):
            ids = np.concatenate([request["prompt"], earlier]).astype(np.int32)
            room = room_for(request["max_tokens"], len(earlier), self._limit)
            settings = SamplingParams(seed=seed, max_tokens=room, **shared)
            prompt = {**fields, "prompt_token_ids": ids.tolist()}
            engine.add_request(str(number), prompt, settings, lora_request=self._adapter)
            self._unfinished += 1

    def step(self) -> dict[int, Output]:
        """Take one of vLLM's steps. Only new tokens count as progress."""
        processor = self._llm.llm_engine.output_processor
        process = processor.process_outputs

        def noting(outputs: list[Any], *rest: Any, **named: Any) -> Any:
            if outputs:
                progress.note()
                self._steps, self._fullest = self._steps + 1, max(self._fullest, len(outputs))
                # vLLM has no fixed slots. Each step could have been as full as the fullest.
                self.slots = self._steps * self._fullest
            return process(outputs, *rest, **named)

        with patch.object(processor, "process_outputs", noting):
            ended = [one for one in self._llm.llm_engine.step() if one.finished]
        outputs = {int(x.request_id): _as_arrays(x, self._set_width) for x in ended}
        self._unfinished -= len(ended)
        if not self.is_busy:
            self._drain()
        return outputs

    def release(self, numbers: Iterable[int]) -> None:
        """Do nothing: vLLM evicts the prefixes that were used least recently."""

    def _drain(self) -> None:
        """Finish the step that vLLM queued before it saw that the last completion had stopped.

        Otherwise that step is still in flight when the cache is reset or the engine sleeps, and an
        engine that reports its experts dies at its next step.
        """
        engine = self._llm.llm_engine
        while engine.engine_core.engine_core.batch_queue:
            engine.step()


def _as_arrays(request: Any, set_width: int) -> Output:
    """Each position's entries begin with the token that was sampled there."""
    [output], prompt_tokens = request.outputs, len(request.prompt_token_ids)
    ids, flat = np.array(output.token_ids, np.int32), output.logprobs
    first = np.asarray(flat.start_indices, np.int64)
    if not np.array_equal(np.asarray(flat.token_ids)[first], ids):
        raise RuntimeError("vLLM's log-probabilities are not those of the sampled tokens.")
    logprobs, routes = np.asarray(flat.logprobs, np.float32)[first], output.routed_experts
    if routes is not None and len(routes) != prompt_tokens + len(ids) - 1:
        raise RuntimeError(
            "vLLM did not report the experts of every token. Set algorithm.routing_replay=false."
        )
    routes = None if routes is None else routes.astype(np.int16)
    sets = _as_sets(output, set_width) if set_width else None
    return Output(ids, logprobs, output.finish_reason, routes, sets)


def _as_sets(output: Any, width: int) -> np.ndarray:
    """A set that ties have made too wide is left empty, which stands for the vocabulary."""
    sets = output.sampling_mask.token_ids if output.sampling_mask else []
    if len(sets) != len(output.token_ids) or not all(map(contains, sets, output.token_ids)):
        raise RuntimeError(
            "vLLM did not report the set of every token. Unset rollout.top_p and rollout.top_k."
        )
    ended = ([*own, -1] if len(own) <= width else [-1] for own in sets)
    return np.fromiter(chain.from_iterable(ended), np.int32)
