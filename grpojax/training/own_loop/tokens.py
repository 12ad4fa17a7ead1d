"""Checking the tokens and numbers that a user's loop hands over, before any device sees them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from grpojax.chat.messages import read_prompt
from grpojax.errors import Refusal
from grpojax.planning.plan import Plan
from grpojax.types import Row


def prompt_ids(plan: Plan, prompt: Any, name: str) -> np.ndarray:
    """Take ids as they are. Text and messages are rendered as a row's prompt would be."""
    has_messages = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
    if not (has_messages or isinstance(prompt, str)):
        return _ids(
            plan, prompt, name, "data.max_prompt_tokens", plan.config.data.max_prompt_tokens
        )
    try:
        row = Row("", name, read_prompt(prompt, name), None, {})
    except ValueError as problem:
        raise Refusal(str(problem)) from None
    return plan.tokenizer.prompts([row], name)[0].ids


def completion_ids(plan: Plan, completion: Any, prompt: np.ndarray, name: str) -> np.ndarray:
    """Check the ids that follow a prompt."""
    ids = _ids(plan, completion, name, "rollout.max_new_tokens", plan.config.rollout.max_new_tokens)
    check_positions(plan, len(prompt) + len(ids), name)
    return ids


def check_positions(plan: Plan, tokens: int, name: str) -> None:
    """Refuse a sequence that is longer than the model can read."""
    if tokens > (most := plan.memory_plan.architecture.spec.max_positions):
        raise Refusal(f"{name} and the prompt come to {tokens} tokens. The model reads {most}.")


def numbers(given: Any, name: str, *shapes: tuple[int, ...]) -> np.ndarray:
    """Give finite numbers in one of these shapes, spread out to the first."""
    array = _array(given)
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise Refusal(f"{name} must be numbers, not {given!r:.60}.")
    if array.shape not in shapes:
        wanted = " or ".join(
            f"one for each of {s[0]} tokens" if s else "one number" for s in shapes
        )
        raise Refusal(f"{name} has the shape {array.shape}, and must be {wanted}.")
    if not np.all(np.abs(array.astype(np.float64)) <= np.finfo(np.float32).max):
        raise Refusal(f"{name} holds a number that is not finite.")
    return np.broadcast_to(array.astype(np.float32), shapes[0])


def _ids(plan: Plan, given: Any, name: str, key: str, limit: int) -> np.ndarray:
    ids, vocabulary = _array(given), plan.memory_plan.architecture.spec.vocabulary
    if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu":
        raise Refusal(f"{name} must be a list of one or more token ids, not {given!r:.60}.")
    if len(ids) > limit:
        raise Refusal(f"{name} has {len(ids)} tokens, and {key} is {limit}.")
    if len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
        raise Refusal(f"{name} has the id {outside[0]}. The model's are 0 to {vocabulary - 1}.")
    return ids.astype(np.int32)


def _array(given: Any) -> np.ndarray:
    try:
        return np.asarray(given)
    except ValueError:  # Its lists have different lengths.
        return np.asarray(None)
