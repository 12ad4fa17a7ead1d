"""The keys for tools, environments and agents."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from grpojax.config.sections import Auto, Count, Natural, Positive, Section

CALL_FORMATS = "hermes", "llama3", "qwen_xml", "glm", "mistral", "harmony", "olmo"
Command = Annotated[list[Annotated[str, Field(coerce_numbers_to_str=True)]], Field(min_length=1)]
Url = Annotated[str, Field(pattern=r"^(http|ws)s?://")]
_NOT_FOR_AGENTS = (
    "tools",
    "mcp",
    "openenv",
    "factory",
    "max_parallel_calls",
    "max_result_characters",
)
_AGENT_DEFAULTS = {"max_turns": 100, "timeout_seconds": 600}


class EnvironmentConfig(Section):
    """What answers the model between its turns. If nothing does, there is one turn."""

    tools: list[str] = Field(default=[])
    """Each is `file.py:function`, as for TRL, a YAML or Python file of verl's, or `python`."""
    mcp: list[Url | Command] = Field(default=[])
    """MCP servers whose tools the model may call: each a URL, or a command as a list of words."""
    openenv: Url | None = None
    """The URL of an OpenEnv server, which is then the environment."""
    factory: str | Annotated[dict[str, str], Field(min_length=1)] | None = None
    """`file.py:Class`, as written for TRL, or a subclass of `grpojax.Environment`.

    `{name: that, ...}` chooses by each row's `environment` column.
    """
    agent: str | Command | None = None
    """Your own agent, which plays each episode: `file.py:function`, or a command as a list."""
    args: dict[str, Any] = Field(default={})
    """Keywords for the factory, the agent's function, or an OpenEnv server's `reset`."""
    history: Literal["keep", "template"] = "keep"
    """Earlier turns stay as sampled, or each turn sees what the chat template makes of them."""
    host: str = "127.0.0.1"
    """The address on which the agents' endpoint listens. It speaks plain HTTP."""
    port: Annotated[Natural, Field(le=65535)] = 0
    """Its port; 0 is any free one."""
    max_episodes: Count | Auto = "auto"
    """The most that are live at once. `auto` is 128 for each GPU, and at least 256.

    But it is no more than a quarter of the limit on open files.
    """
    max_turns: Count = 8
    """The model's turns in an episode. With an agent the default is 100."""
    timeout_seconds: Positive = 60
    """The deadline for one call of a tool, or of an environment's method, in its own time.

    For an agent it bounds the time from one request to the next, and the default is 600.
    """
    max_result_characters: Count | None = None
    """Cut a longer result in its middle. One that would not fit the episode is always cut."""
    max_parallel_calls: Count | None = None
    """The most calls that run at once, over all episodes."""
    parser: Literal[("auto", *CALL_FORMATS)] = "auto"  # type: ignore[valid-type]
    """How tool calls are read. `auto` finds the format that the chat template writes."""

    @model_validator(mode="before")
    @classmethod
    def _take_args_from_the_factory(cls, tree: Any) -> Any:
        """Read `factory: {function: F, args: A}`, which is how a reward gets its keywords."""
        factory = tree.get("factory") if isinstance(tree, Mapping) else None
        if not isinstance(factory, Mapping):
            return tree
        if factory.keys() == {"function", "args"} and isinstance(factory["args"], Mapping):
            args = {**factory["args"], **(tree.get("args") or {})}
            return {**tree, "factory": factory["function"], "args": args}
        if any(isinstance(one, Mapping) for one in factory.values()):
            raise ValueError("a factory is file.py:Class. Named ones share environment.args.")
        return tree

    @model_validator(mode="before")
    @classmethod
    def _give_an_agent_more_room(cls, tree: Any) -> Any:
        if isinstance(tree, Mapping) and tree.get("agent"):
            return {**_AGENT_DEFAULTS, **tree}
        return tree

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        others = [key for key in _NOT_FOR_AGENTS if getattr(self, key)]
        if self.agent and others:
            raise ValueError(
                "environment.agent brings its own tools and environment, so it does not go with "
                f"environment.{others[0]}."
            )
        if self.openenv and self.factory:
            raise ValueError("environment.openenv and environment.factory are both set. Set one.")
        if self.args and not (self.factory or self.openenv or isinstance(self.agent, str)):
            raise ValueError(
                "environment.args are for environment.factory, environment.openenv or a function "
                "in environment.agent, and none of those is set."
            )
        return self

    @property
    def is_set(self) -> bool:
        """Whether episodes may have several turns."""
        return bool(self.tools or self.mcp or self.brings_its_task)

    @property
    def brings_its_task(self) -> bool:
        """Whether the environment or the agent may write the prompt, and give the reward."""
        return bool(self.factory or self.openenv or self.agent)

    @property
    def factories(self) -> dict[str, str]:
        """The factories by name. A single one has an empty name."""
        return {"": self.factory} if isinstance(self.factory, str) else self.factory or {}

    @property
    def references(self) -> list[str]:
        """All the tools and factories, and the agent if that is a function."""
        agents = [self.agent] if isinstance(self.agent, str) else []
        return [*self.tools, *self.factories.values(), *agents]
