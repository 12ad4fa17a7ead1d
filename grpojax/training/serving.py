"""`grpojax serve`: the agents' endpoint on a saved step."""

import asyncio
import itertools
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from grpojax.chat.asking import Ask, Reply
from grpojax.chat.requests import Requests
from grpojax.config.loading import dotted, load
from grpojax.errors import Interrupted
from grpojax.placement.sampling import for_training
from grpojax.planning.model_files import ModelFiles
from grpojax.planning.plan import make_plan
from grpojax.records import console
from grpojax.records.folder import RunFolder
from grpojax.rollout.client import Client, Service
from grpojax.rollout.conversation import Conversation
from grpojax.rollout.endpoint.server import Access, Endpoint
from grpojax.rollout.sampler import Key
from grpojax.runtime.awaiting import begun
from grpojax.runtime.hosts import ALONE
from grpojax.training import stored
from grpojax.training.evaluation import loaded_rollout
from grpojax.training.stopping import Stopping
from grpojax.training.weights import check_own_tokenizer, choose_step

_OF_THE_PROMPT = "system_prompt", "chat_template", "template_args", "max_prompt_tokens"


class Forgetful:
    """Answers each request as an episode of its own, of which nothing is kept."""

    def __init__(self, service: Service, requests: Requests) -> None:
        self._service, self._requests, self._numbers = service, requests, itertools.count(1)

    def ask(self, ask: Ask) -> asyncio.Future[Reply]:
        """Begin a turn, or raise BadAsk."""
        with ExitStack() as stack:
            turn = stack.enter_context(self._conversation()).ask(ask)
            close = stack.pop_all().close
        turn.add_done_callback(lambda _: close())
        return turn

    def count(self, ask: Ask) -> int:
        """Count the tokens that the model would read."""
        with self._conversation() as conversation:
            return conversation.count(ask)

    def _conversation(self) -> closing[Conversation]:
        self._service.sampler.join(number := next(self._numbers))
        client = Client(self._service, number, Key(number, 0))
        return closing(Conversation(client, self._requests, max_turns=1))


def serve(
    folder: RunFolder,
    wanted: str | None,
    port: int,
    overrides: Mapping[str, Any],
    trust_run: bool,
    announce: Callable[[int, Access], None],
) -> None:
    """Serve the `wanted` step until a signal comes. `announce` is called when it is ready."""
    config = load(_without_its_task(stored.portable_config(folder)), overrides)
    config = config.changed("rollout", sleep=False, offload=False)
    config = config.changed("algorithm", advantage=None, loss=None)
    if not trust_run:
        stored.refuse_what_needs_trust(folder, config, ["environment.agent", *dotted(overrides)])
    check_own_tokenizer(ModelFiles.find(config, weights=False), folder)
    step, stopping = choose_step(folder, config, wanted), Stopping(None, 1, ALONE, 0)
    with suppress(Interrupted), stopping.listening(), ExitStack() as stack:
        stack.enter_context(console.logging_to(console.terminal(quiet=True)))
        logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        endpoint = Endpoint(port=port)
        begun(endpoint.start(), "episodes").result()
        stack.callback(lambda: begun(endpoint.close(), "episodes").result())
        plan = make_plan(config, for_training=False, evaluated=folder)
        engine_only = replace(plan, parser=None, rewards=[])
        sampler = loaded_rollout(
            engine_only, folder, step, logs, stopping.check_stop, stack
        ).sampler
        sampling, spec = for_training(plan.memory_plan), plan.memory_plan.architecture.spec
        tokenizer = plan.tokenizer.inner.backend_tokenizer
        service = Service(sampler, sampling, spec.max_positions, tokenizer)
        requests = Requests(plan.tokenizer, plan.stop_ids, config.environment.parser)
        # Client 0 never asks and never leaves, which keeps the round open.
        sampler.begin(sampling, clients=[0], live=sys.maxsize)
        announce(step, stack.enter_context(endpoint.opened(Forgetful(service, requests))))
        sampler.finish(lockstep=False, check=stopping.check_stop)


def _without_its_task(config: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out a run's rows and code. The engine is planned for an agent, which is never run."""
    return {
        **config,
        "data": {key: x for key, x in config["data"].items() if key in _OF_THE_PROMPT},
        "environment": {
            "agent": [sys.executable],
            "parser": config["environment"].get("parser", "auto"),
        },
        "rewards": [],
        "callbacks": [],
        "validation": {},
    }
