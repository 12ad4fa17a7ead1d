"""Callbacks, and what they have decided: to stop or save the run, or to reweight its sources."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from grpojax.config.mixture import check_weights
from grpojax.config.own_function import OwnFunction
from grpojax.config.sections import FunctionConfig
from grpojax.errors import RunFailure
from grpojax.runtime.masking import describe

_KEYWORDS = "event", "step", "metrics", "control", "state"


@dataclass(slots=True)
class Control:
    """What a callback may change. A misspelt attribute raises."""

    weights: dict[str, float]
    should_stop: bool = False
    should_save: bool = False


@dataclass(frozen=True)
class CallbackState:
    """The callbacks' part of a checkpoint.

    `weights` is empty until one has set them. `states` has each callback's own dict. `seen` has
    the last step of each event, so that a resume can make up for a call that was cut off.
    `save_step` is this step, if one wants it saved.
    """

    should_stop: bool = False
    weights: Mapping[str, float] = field(default_factory=dict)
    states: Sequence[Mapping[str, Any]] = ()
    seen: Mapping[str, int] = field(default_factory=dict)
    save_step: int | None = None

    def is_behind(self, step: int) -> bool:
        """A user's own loop keeps its state here too. Tell whether that is an earlier step's."""
        return self.seen.get("state", step) < step


class Callbacks:
    """A config's callbacks. `weights` are its mixture's, if it has one."""

    def __init__(self, named: Sequence[str | FunctionConfig], weights: Mapping[str, float]) -> None:
        self.functions = [OwnFunction(one, "callbacks", _KEYWORDS) for one in named]
        self._weights = weights

    def __call__(
        self, event: str, metrics: Mapping[str, float], before: CallbackState
    ) -> CallbackState:
        """Call each in turn. If one fails, none has had any effect."""
        step, states = int(metrics["step"]), []
        decided = before.should_stop, before.save_step == step
        control = Control(dict(before.weights or self._weights), *decided)
        for number, function in enumerate(self.functions):
            state = as_stored(before.states[number]) if before.states else {}
            try:
                result = function(
                    event=event, step=step, metrics=dict(metrics), control=control, state=state
                )
                if result is not None and result is not control:
                    raise ValueError(f"it returned {result!r:.60}, but decides through `control`")
                self._check(control)
                states.append(as_stored(state))
            except (Exception, SystemExit) as error:
                raise RunFailure(
                    f"The callback {function.name} failed: {describe(error)}"
                ) from error
        weights = {name: float(control.weights[name]) for name in self._weights}
        seen, save_step = {**before.seen, event: step}, step if control.should_save else None
        return CallbackState(bool(control.should_stop), weights, states, seen, save_step)

    def _check(self, control: Control) -> None:
        if set(control.weights) != set(self._weights):
            raise ValueError(
                f"control.weights has {list(control.weights)}, but the named sources of data.train "
                f"are {list(self._weights)}"
            )
        if self._weights:
            check_weights(control.weights)


def as_stored(state: Any) -> Any:
    """Copy a user's state as a checkpoint gives it back, or raise TypeError or ValueError."""
    return json.loads(json.dumps(state, default=_plain, allow_nan=False))


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"`state` is saved as JSON, which cannot hold {value!r:.60}")
    return value.tolist()
