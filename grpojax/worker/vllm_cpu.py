"""Patches that have vLLM's CPU build behave as its GPU build does. Written against 0.32."""

from functools import cache
from typing import Any
from unittest.mock import patch

from vllm.platforms import current_platform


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


def allow_split_prefills(runner: Any) -> None:
    """Let a CPU split the prefill of a seeded request.

    vLLM then rewinds the request's random generator, and only a GPU's can be rewound. Left as it
    is, the generator still gives the same numbers for the same batches.
    """
    if not (current_platform.is_cpu() and hasattr(runner, "_bookkeeping_sync")):
        return
    keep_books = runner._bookkeeping_sync

    def without_generators(*given: Any, **named: Any) -> Any:
        with patch.object(runner.input_batch, "generators", {}):
            return keep_books(*given, **named)

    runner._bookkeeping_sync = without_generators
