"""The other side of an episode."""

from typing import Any, Protocol

from grpojax.samples import Messages, Row


class Environment(Protocol):
    """One instance serves one episode, and is made from the episode's row."""

    def __init__(self, row: Row) -> None: ...

    def step(self, message: dict[str, Any]) -> Messages | None:
        """Answer the model's message with further messages, or end the episode with None."""


class SingleTurn:
    """The model answers its prompt, and that is all."""

    def __init__(self, row: Row) -> None:
        pass

    def step(self, message: dict[str, Any]) -> None:
        """End the episode."""
