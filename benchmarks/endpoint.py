"""What the HTTP endpoint adds to a rollout of 1,000 live episodes.

python -m benchmarks.endpoint [--episodes 1000] [--turns 2] [--rounds 1] [--hidden 64] [--layers 2]

One agent plays the same episodes on the JAX engine through `client.chat`, through plain HTTP, and
through the `openai` package with a client for each episode. The model is random and small, since a
faster engine makes HTTP's share larger. Its turns have about 200 tokens. In lockstep every way
samples the same tokens, and the engine stands still while requests are made and answered.
"""

import argparse
import logging
import ssl
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import aiohttp
import openai

from grpojax.cli.doctor import random_model
from grpojax.config.functions import standing_for
from grpojax.config.loading import RECIPES, load
from grpojax.placement.sampling import for_training
from grpojax.planning.plan import make_plan
from grpojax.runtime.awaiting import begun
from grpojax.runtime.plain_data import digest
from grpojax.training.evaluation import loaded_rollout
from grpojax.types import Group, Messages

GROUP, TURN_TOKENS, RESULT = 8, 256, "All of the tests have passed. " * 4
WAYS = "client.chat", "plain HTTP", "openai, certificates read once", "openai"
TLS = ssl.create_default_context()
LOOPS = {"endpoint": "episodes", "agent": "users' code"}


class Agent:
    """Talks in the chosen `way`, and notes the most threads and live episodes that it saw."""

    def __init__(self, turns: int) -> None:
        self.turns, self.way = turns, WAYS[0]
        self.live = self.most_live = self.most_threads = 0

    async def __call__(self, client: Any, row: dict[str, Any]) -> float:
        """Play one episode."""
        messages: Messages = [{"role": "user", "content": f"Do task {row['number']}."}]
        self.live += 1
        api = None
        if self.way.startswith("openai"):
            own = None if self.way == "openai" else openai.DefaultAsyncHttpxClient(verify=TLS)
            api = openai.AsyncOpenAI(
                base_url=client.base_url, api_key=client.api_key, http_client=own
            )
        for _ in range(self.turns):
            body: dict[str, Any] = {"model": "any", "messages": messages, "max_tokens": TURN_TOKENS}
            if api:
                text = (await api.chat.completions.create(**body)).choices[0].message.content
            elif self.way == "plain HTTP":
                url, key = f"{client.base_url}/chat/completions", {"x-api-key": client.api_key}
                async with _session().post(url, json=body, headers=key) as response:
                    text = (await response.json())["choices"][0]["message"]["content"]
            else:
                text = (await client.chat(messages, max_tokens=TURN_TOKENS))["content"]
            messages += [
                {"role": "assistant", "content": text},
                {"role": "user", "content": RESULT},
            ]
            self.most_live = max(self.most_live, self.live)
            self.most_threads = max(self.most_threads, threading.active_count())
        self.live -= 1
        if api:
            await api.close()
        return 0


@cache
def _session() -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())


async def _thread_seconds() -> float:
    return time.thread_time()


def _clocks() -> dict[str, float]:
    threads = {name: begun(_thread_seconds(), loop).result() for name, loop in LOOPS.items()}
    return {"seconds": time.perf_counter(), "cpu": time.process_time(), **threads}


def measure(folder: Path, arguments: argparse.Namespace) -> Iterator[tuple[str, dict[str, float]]]:
    """Yield each way with a rollout's figures, for each round."""
    shape = random_model.config_of(hidden=arguments.hidden, layers=arguments.layers)
    prompts, agent = arguments.episodes // GROUP, Agent(arguments.turns)
    config = {
        "run": {"dir": folder / "run"},
        "model": {"name": str(random_model.save(folder / "model", shape)), "dtype": "float32"},
        "data": {
            "train": {"task": "blank", "rows": prompts},
            "chat_template": RECIPES / "chatml_tools.jinja",
            "max_prompt_tokens": 128,
        },
        "environment": {"agent": "<python>:agent", "max_episodes": arguments.episodes},
        "rollout": {
            "engine": "jax",
            "lockstep": True,
            "prompts_per_step": prompts,
            "group_size": GROUP,
            "max_new_tokens": arguments.turns * (TURN_TOKENS + 128),
        },
    }
    with standing_for({"<python>:agent": agent}), ExitStack() as stack:
        plan = make_plan(load(config), for_training=False)
        rollout = loaded_rollout(plan, None, 0, folder, lambda: None, stack)
        play = rollout.play(for_training(plan.memory_plan))
        groups = [Group(number, plan.train[number]) for number in range(prompts)]
        for agent.way in WAYS:  # This compiles, and imports what each way needs.
            play(groups[:1], 0)()
        stack.callback(lambda: begun(_session().close()).result())
        samples = set()
        for agent.way in WAYS * arguments.rounds:
            agent.most_live = agent.most_threads = 0
            before = _clocks()
            episodes = [one for group in play(groups, 0)() for one in group.episodes]
            spent = {name: now - before[name] for name, now in _clocks().items()}
            samples.add(digest([branch.ids.tolist() for e in episodes for branch in e.branches]))
            if len(samples) > 1 or any(episode.has_failed for episode in episodes):
                raise SystemExit(f"Through {agent.way}, episodes failed or had other tokens.")
            tokens = sum(episode.own_tokens for episode in episodes)
            peaks = {"live": agent.most_live, "threads": agent.most_threads}
            yield agent.way, {**spent, **peaks, "tokens": tokens}


def main() -> None:
    """Print a row for each way, of medians over the rounds."""
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = {"episodes": 1000, "turns": 2, "rounds": 1, "hidden": 64, "layers": 2}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments, found = parser.parse_args(), dict[str, list[dict[str, float]]]()
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as folder:
        for way, figures in measure(Path(folder), arguments):
            found.setdefault(way, []).append(figures)
            print(f"{way}: {figures['seconds']:.1f} s", file=sys.stderr)
    medians = {
        way: {name: statistics.median(one[name] for one in rounds) for name in rounds[0]}
        for way, rounds in found.items()
    }
    base = medians[WAYS[0]]
    requests = base["live"] * arguments.turns
    print(
        f"{base['live']:.0f} live episodes, {base['tokens'] / requests:.0f} tokens a turn, "
        f"{base['tokens'] / base['seconds']:.0f} tokens a second. "
        "The last two columns are CPU time that a request adds to a thread.\n\n"
        "| Way | Seconds | Ratio | CPU seconds | Threads | Endpoint, ms | Client library, ms |\n"
        "| --- | --- | --- | --- | --- | --- | --- |"
    )
    for way, one in medians.items():
        added = " | ".join(f"{1000 * (one[name] - base[name]) / requests:.2f}" for name in LOOPS)
        print(
            f"| {way} | {one['seconds']:.1f} | {one['seconds'] / base['seconds']:.3f} "
            f"| {one['cpu']:.1f} | {one['threads']:.0f} | {added} |"
        )


if __name__ == "__main__":
    main()
