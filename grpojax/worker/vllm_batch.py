"""vLLM's running batch, driven one step at a time."""

from collections.abc import Iterable, Mapping
from itertools import chain, zip_longest
from operator import contains
from typing import Any
from unittest.mock import patch

import numpy as np
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

from grpojax.worker import progress
from grpojax.worker.batching import Output, room_for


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
        self._numbers: dict[str, int] = {}
        self.slots = self._steps = self._fullest = 0

    @property
    def is_busy(self) -> bool:
        """Whether a completion has yet to end."""
        return bool(self._numbers)

    def add(self, request: Mapping[str, Any]) -> None:
        """Queue each completion as a sequence of its own."""
        prompts, settings, stop = [], [], list(request["stop"])
        shared = {**self._shared, "stop": stop, "detokenize": bool(stop)}
        for seed, earlier in zip_longest(request["seeds"], request["earlier"], fillvalue=()):
            ids = np.concatenate([request["prompt"], earlier]).astype(np.int32)
            room = room_for(request["max_tokens"], len(earlier), self._limit)
            prompts.append({"prompt_token_ids": ids.tolist()})
            settings.append(SamplingParams(seed=seed, max_tokens=room, **shared))
        names = self._llm.enqueue(prompts, settings, lora_request=self._adapter, use_tqdm=False)
        # vLLM's outputs carry these names without their random endings.
        self._numbers.update(
            zip((name.partition("-")[0] for name in names), request["numbers"], strict=True)
        )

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
        outputs = {self._numbers.pop(x.request_id): _as_arrays(x, self._set_width) for x in ended}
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
