"""Who plays an episode: our tool loop, or the user's own agent."""

from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING, Any, Protocol

from grpojax.chat.requests import Requests
from grpojax.config.environment import EnvironmentConfig
from grpojax.environments.calling import Calls
from grpojax.environments.own_agent import Earned, OwnAgent
from grpojax.environments.runners import EnvironmentFailed
from grpojax.rollout.client import Client
from grpojax.rollout.conversation import Conversation
from grpojax.types import Prompt, Transcript

if TYPE_CHECKING:
    from grpojax.rollout.endpoint.server import Endpoint


class Player(Protocol):
    """Plays one episode on its client. All is called on the episodes' loop, in this order."""

    prompt: Prompt
    """Its group's, or after `reset` what the environment has made of that."""

    @property
    def own(self) -> Any:
        """Any object of the user's that a reward function may be given."""

    async def reset(self) -> None:
        """Do all that comes before the first request, so that a group can ask together."""

    async def play(self) -> tuple[str, Transcript]:
        """Play to the end, and close the client. Say why it ended, and what went on."""

    async def save(self) -> None:
        """While `play` waits for the next round, put into the client's log what a resume needs."""

    async def close(self) -> None:
        """Release what it holds. This may come at any time, and more than once."""


NewPlayer = Callable[[Client, Prompt], Player]


class OwnPlayer:
    """Gives the user's agent an address and a key, for as long as it plays."""

    own = None

    def __init__(
        self,
        agent: OwnAgent,
        endpoint: "Endpoint",
        requests: Requests,
        config: EnvironmentConfig,
        calls: Calls,
        client: Client,
        prompt: Prompt,
    ) -> None:
        self.prompt, self._agent, self._endpoint, self._calls = prompt, agent, endpoint, calls
        keeps = config.history == "keep"
        self._talk = Conversation(client, requests, config.max_turns, keeps, prompt.row.pictures)

    async def reset(self) -> None:
        """Do nothing: the agent writes its own prompts."""

    async def play(self) -> tuple[str, Transcript]:
        """Run the agent. One that has run out of context or turns counts as truncated."""
        talk, earned, failure = self._talk, Earned({}, {}), ""
        with closing(talk), self._endpoint.opened(talk) as access:
            try:
                earned = await self._agent.play(
                    talk, self.prompt.row, access.base_url, access.api_key, self._calls
                )
            except EnvironmentFailed as problem:
                failure = str(problem)
        transcript = Transcript(
            talk.messages,
            talk.last_turn,
            calls=sum(len(message.get("tool_calls", ())) for message in talk.messages),
            rewards=earned.rewards,
            failure=failure,
            extra_fields=earned.extras,
        )
        return "failed" if failure else "length" if talk.ran_out else talk.finish_reason, transcript

    async def save(self) -> None:
        """Do nothing: a resume runs the agent again."""

    async def close(self) -> None:
        """Do nothing: `play` leaves nothing of the agent's running."""
