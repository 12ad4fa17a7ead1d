"""`grpojax.Trainer`."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np

from grpojax.algorithms import settings
from grpojax.config.callbacks import CallbackState, as_stored
from grpojax.errors import Interrupted, Refusal
from grpojax.learner.totals import Totals
from grpojax.placement.sampling import for_training
from grpojax.planning.python_objects import ConfigSource, load_with_objects
from grpojax.records.files import sha256
from grpojax.rewards.summary import summarize
from grpojax.runtime.masking import masking_output
from grpojax.runtime.phases import phase
from grpojax.training.own_loop import tokens
from grpojax.training.own_loop.datum import Checked, Datum, checked, groups_of
from grpojax.training.own_loop.losses import Losses
from grpojax.training.own_loop.sampling import Asked, Requests
from grpojax.training.own_loop.unread_keys import refuse_what_is_not_read
from grpojax.training.start import Start
from grpojax.types import Batch

_OF_AN_UPDATE = "grad_norm", "learning_rate", "tokens/computed"
log = logging.getLogger(__name__)


class Trainer:
    """A run whose loop is yours. It resumes `run.dir` if that holds one.

    Use it in a `with` block, or call `close`. A `Refusal` from a call leaves everything as it was.
    Any other error, or a signal, ends the run as `close` does. On several hosts, all make the same
    calls with the same data.

    Args:
        config: As for `grpojax.train`. Its data and rewards are not used.
        overrides: Values for dotted keys.
    """

    def __init__(self, config: ConfigSource, overrides: Mapping[str, Any] | None = None) -> None:
        started, self._pid = time.monotonic(), os.getpid()
        own = dict(overrides or {}) | {"run.own_loop": True, "rewards": []}
        own |= {"data.train": None, "data.validation": None}
        with masking_output(), ExitStack() as stack:
            loaded, given = load_with_objects(config, own, train=None, validation=None)
            refuse_what_is_not_read(loaded)
            self._start = start = Start(loaded, given, started, stack)
            # Between calls, Ctrl-C is the script's. Several hosts must agree on any stop.
            spared = [signal.SIGINT] if start.hosts.count == 1 else []
            stack.enter_context(start.stopping.listening(spared))
            start.begin()
            self._stack, self._lock, self._is_open = stack.pop_all(), threading.RLock(), True
        with self._working(may_stop=False), masking_output():
            self._parts, self._run = start.load()
        start.narration.close()
        self._stack.enter_context(phase("in your loop", is_announced=False))
        # A later Trainer needs the devices' memory, while a variable may still hold this one.
        self._stack.callback(vars(self._parts.learner).clear)
        if start.hosts.count == 1:  # `atexit` comes too late, when no thread can write a save.
            left_open = partial(self._end, Interrupted("the end of the program", 0))
            threading._register_atexit(left_open)  # type: ignore[attr-defined]
        self._plan, self._losses = start.plan, Losses(start.plan.config)
        self._state: Any = next(iter(as_stored(self._run.progress.steering.states)), {})
        self._saved_step = self.step if start.origin.run and not start.origin.is_fork else None
        self._has_warned = False
        self._next_step()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not error or (isinstance(error, SystemExit) and not error.code):
            self.close()
        elif isinstance(error, KeyboardInterrupt):
            self._end(Interrupted("SIGINT", 128 + signal.SIGINT))
        else:  # A save takes all hosts, and the others may not have raised this.
            self._end(error, can_save=self._start.hosts.count == 1)

    @property
    def step(self) -> int:
        """The optimizer steps taken so far."""
        return self._run.progress.step

    @property
    def tokenizer(self) -> Any:
        """The model's tokenizer, as transformers loads it."""
        return self._plan.tokenizer.inner

    @property
    def state(self) -> Any:
        """What the loop needs to go on from this step. Assign it after `optim_step`, or `save`."""
        return self._state

    @state.setter
    def state(self, state: Any) -> None:
        self._check_open()
        if self._totals:
            raise Refusal("A checkpoint holds no gradient. Save, or set state, after optim_step.")
        self._note(state)

    def sample(
        self,
        prompt: Any,
        n: int = 1,
        max_tokens: int | None = None,
        seed: int | None = None,
        stop: Sequence[str] = (),
    ) -> Asked:
        """Ask for `n` completions of ids, messages or text. Call `result()` on this, or await it.

        All that is asked for before an answer is needed makes one batch. The draws follow from
        `run.seed`, the prompt and `seed`. Without one, each call gets new draws.
        """
        with self._lock:
            self._check_open()
            if not (rollout := self._parts.rollout):
                raise Refusal("This algorithm.name starts no engine. Leave it out, to sample.")
            return self._requests.add(rollout.sampler, self.step, prompt, n, max_tokens, seed, stop)

    def forward(
        self, data: Iterable[Datum], model: Literal["policy", "reference"] = "policy"
    ) -> list[np.ndarray]:
        """Give each completion's log-probabilities, under these weights or the initial ones."""
        if model not in ("policy", "reference"):
            raise Refusal(f"model is 'policy' or 'reference', not {model!r:.60}.")
        samples = [one.sample for one in self._checked(data)]
        with self._working(), self._parts.meters("train"):
            return [np.array(x.logprobs) for x in self._parts.learner.forward(samples, model)]

    def forward_backward(
        self, data: Iterable[Datum], loss: str | Callable[..., Any]
    ) -> dict[str, float]:
        """Add the gradient of the loss, summed over the tokens by their weights, to this step's.

        `loss` is `cross_entropy`, `importance_sampling`, `ppo`, `cispo`, or a JAX function as for
        `algorithm.loss`. Give that sum as `loss`, and means over the tokens such as `entropy`.
        """
        chosen, learner = self._losses(loss), self._parts.learner
        found, samples = self._checked(data, chosen.needs), []
        for sample, _ in found:
            is_flat = chosen.follows_advantage and not sample.advantages[sample.trained].any()
            samples.append(replace(sample, skipped=is_flat or not sample.trained.any()))
        with self._working():
            self._save_if_due()
            with self._parts.meters("train"):
                if "reference" in chosen.loss.reads:
                    pairs = zip(samples, learner.forward(samples, "reference"), strict=True)
                    samples = [replace(s, reference_logprobs=x.logprobs) for s, x in pairs]
                sums = learner.forward_backward(samples, replace(chosen.loss, step=self.step + 1))
            self._data += found
            self._totals.update(sums)
            self._totals.check_gap(self._parts.max_logprob_gap)
        metrics = Totals({**sums, "updates": 1}).metrics(0)
        return {k: x for k, x in metrics.items() if k not in _OF_AN_UPDATE}

    def optim_step(
        self, learning_rate: float | None = None, metrics: Mapping[str, float] | None = None
    ) -> dict[str, float]:
        """Apply the gradient, by default at the config's rate, and put the step on record.

        Give the step's metrics, among which your own `metrics` are logged too.
        """
        plan, step = self._plan, self.step + 1
        if learning_rate is None:
            learning_rate = settings.learning_rate(plan.config.train, step, max(plan.steps, step))
        if tokens.numbers(learning_rate, "learning_rate", ()) < 0:
            raise Refusal(f"learning_rate is {learning_rate}, and cannot be negative.")
        own = {
            str(k): float(tokens.numbers(x, f"metrics[{k!r}]", ()))
            for k, x in (metrics or {}).items()
        }
        self._check_open()
        if not self._totals:
            raise Refusal("There is no gradient to apply. Call forward_backward first.")
        self._flush()  # What has been asked for comes from the weights of that moment.
        with self._working(may_stop=False):
            parts, rate = self._parts, float(learning_rate)
            with parts.meters("train"):
                self._totals.update(parts.learner.optim_step(rate))
            groups = groups_of(self._data, plan.tokenizer)
            has_rewards = any(one.episode.reward is not None for one in self._data)
            figures = {"completions/mean_length": 0.0}
            figures |= summarize(groups, lambda row: "reward" if has_rewards else "") | own
            totals, generated = self._totals, self._requests.tokens
            figures |= {"tokens/generated": generated, "tokens/trained": totals["tokens"]}
            figures |= totals.metrics(rate)
            figures |= parts.meters.read(self._began, generated, totals["operations"])
            progress = parts.progress_after(self._run.progress, figures["grad_norm"] > 0)
            if self._state != {} and not progress.steering.states:  # It was filled in place.
                progress = replace(progress, steering=CallbackState(seen={"state": step - 1}))
            advantages = [float(s.advantages[s.trained][:1].sum()) for s, _ in self._data]
            self._next_step()
            self._run.record(progress, Batch(groups, 0, {}), advantages, figures)
        return figures | {"step": step}

    def save(self, state: Any = None) -> None:
        """Write a checkpoint of this step, with `state` or else `self.state`, and wait for it."""
        self.state = self._state if state is None else state
        if self._saved_step != self.step:
            with self._working(may_stop=False), self._parts.meters("checkpoint"):
                self._run.save_and_wait()
                self._saved_step = self.step

    def close(self) -> None:
        """Save the last step, write the proof, and give the devices and the folder back."""
        if self._is_open and self._run.progress.steering.is_behind(self.step):
            log.warning("Step %d is saved with a state that was given earlier.", self.step)
            with suppress(Refusal):  # It was spoilt in place, so a resume will go back.
                self._note(self._state)
        self._end(None)

    def _note(self, state: Any) -> None:
        """Keep a copy as a callback's state is kept, with its step. Having none needs no step."""
        try:
            states = [] if (stored := as_stored(state)) == {} else [stored]
        except (TypeError, ValueError) as problem:
            raise Refusal(f"This state cannot be saved as JSON: {problem}") from None
        if self._saved_step == self.step and states != list(self._run.progress.steering.states):
            raise Refusal(f"Step {self.step} is saved with another state, and that cannot change.")
        steering = CallbackState(states=states, seen={"state": self.step} if states else {})
        self._state, self._run.progress = state, replace(self._run.progress, steering=steering)

    def _next_step(self) -> None:
        self._requests, self._data = Requests(self._plan, self._flush), list[Checked]()
        self._totals, self._began = Totals(), time.perf_counter()

    def _checked(self, data: Iterable[Datum], needs: Sequence[str] = ()) -> list[Checked]:
        self._check_open()
        found = list(checked(self._plan, data, self.step, needs))
        fields = "prefix", "ids", "engine_logprobs", "advantages", "weights"
        self._check_hosts_agree(getattr(x, name).tobytes() for x, _ in found for name in fields)
        return found

    def _flush(self) -> None:
        """Sample all that has been asked for, in one round."""
        with self._lock:
            if not (waiting := self._requests.waiting):
                return
            self._check_open()
            self._check_hosts_agree(repr(one.summary).encode() for one in waiting)
            parts, rollout = self._parts, self._parts.rollout
            assert rollout
            with self._working():
                parts.source.publish(parts.learner.policy, version=self.step)
                with rollout.engines_turn(), parts.meters("rollout"):
                    rollout.sampler.begin(for_training(self._plan.memory_plan))
                    rollout.sampler.finish()
                self._requests.hand_out()

    def _save_if_due(self) -> None:
        """This waits for a step's first gradient. Until then the user may give another state."""
        if self._totals or not self._run.wants_save():
            return
        if not self._run.progress.steering.is_behind(self.step):
            with self._parts.meters("checkpoint"):
                self._run.save()
        elif not self._has_warned:
            self._has_warned = True
            log.warning("A checkpoint is due, and waits for a step that is given its state.")

    def _check_hosts_agree(self, parts: Iterable[bytes]) -> None:
        if not self._start.hosts.agree_on(lambda: sha256(b"".join(parts))):
            raise Refusal("The hosts gave this call different data. Seed whatever is random.")

    def _check_open(self) -> None:
        if not self._is_open:
            raise Refusal("This Trainer has ended. A new one with the same config resumes its run.")

    @contextmanager
    def _working(self, may_stop: bool = True) -> Iterator[None]:
        """Use the devices. Signals wait for a safe moment, and whatever is raised ends the run."""
        with self._lock:
            self._check_open()
            try:
                with self._start.stopping.listening(), self._start.watching():
                    if may_stop:
                        run = self._run
                        self._start.stopping.between_steps(run.step_seconds, run.save_seconds)
                    yield
            except Interrupted as stop:
                self._end(stop)
                if stop.reason == "SIGINT":
                    raise KeyboardInterrupt from None
                raise SystemExit(stop.exit_status) from None
            except BaseException as error:
                self._end(error)
                raise

    def _end(self, cause: BaseException | None, can_save: bool = True) -> None:
        if os.getpid() != self._pid:  # A fork inherits what is to be called at the program's end.
            return
        with self._lock:
            if self._is_open:
                self._is_open = False
                with self._stack, self._start.stopping.listening(), self._start.watching():
                    if cause and not can_save:
                        self._start.note_failure(cause)
                    else:
                        self._start.end(cause)
