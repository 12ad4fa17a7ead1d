"""The base class of users' environments."""

from abc import ABC, abstractmethod
from typing import Any


class Environment(ABC):
    """Answers each of the model's turns, as a game or a simulated user does.

    One instance serves one episode. Any method may be `async`. A subclass may also have
    `reward(self) -> float | None`, which is logged under the class's name.
    """

    def reset(self, **row: Any) -> Any:
        """Begin an episode on a row's columns. Return text for the prompt's end, or None."""
        return None

    @abstractmethod
    def step(self, message: dict[str, Any]) -> Any:
        """Return a user's reply, or a list of messages, or None to end the episode."""

    def close(self) -> Any:
        """Release what the episode holds."""
        return None
