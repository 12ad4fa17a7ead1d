"""The ways in which work ends early. Each carries a message for the user, not a traceback."""


class Refusal(Exception):
    """The input cannot be used. The message names the cause and the remedy. Exit status 2."""


class Unavailable(Refusal):
    """Data is not on this machine, which says nothing of whether it is right."""


class RunFailure(Exception):
    """A run could not go on. Its last complete step is saved where possible. Exit status 1."""


class PublicationFailure(RunFailure):
    """The engine does not hold the weights that were sent to it."""


class PolicyMismatch(RunFailure):
    """The engine's log-probabilities are not the learner's."""


class MemoryNotFreed(RunFailure):
    """The trainer or the engine keeps GPU memory that the other needs for its turn."""


class Interrupted(BaseException):
    """A signal or the time limit ends the step in hand. Users' `except Exception` lets it pass."""

    def __init__(self, reason: str, exit_status: int) -> None:
        super().__init__(reason, exit_status)
        self.reason, self.exit_status = reason, exit_status
