"""The keys for tools and environments."""

from typing import Annotated, Literal

from pydantic import Field

from grpojax.config.sections import Count, Positive, Section

CALL_FORMATS = "hermes", "llama3", "qwen_xml"


class EnvironmentConfig(Section):
    """What answers the model between its turns. Without `tools` or `factory` there is one turn."""

    tools: list[str] = Field(default=[])
    """Each is `file.py:function`, as written for TRL, or a YAML file of verl's tools."""
    factory: str | Annotated[dict[str, str], Field(min_length=1)] | None = None
    """`file.py:Class`, as written for TRL, or a subclass of `grpojax.Environment`.

    `{name: that, ...}` chooses by each row's `environment` column.
    """
    max_turns: Count = 8
    """The model's turns in an episode."""
    timeout_seconds: Positive = 60
    """The deadline for one call of a tool, or of an environment's method."""
    max_result_characters: Count | None = None
    """Cut a longer result in its middle. One that would not fit the episode is always cut."""
    max_parallel_calls: Count | None = None
    """The most calls that run at once, over all episodes."""
    parser: Literal[("auto", *CALL_FORMATS)] = "auto"  # type: ignore[valid-type]
    """How tool calls are read. `auto` finds the format that the chat template writes."""

    @property
    def is_set(self) -> bool:
        """Whether episodes may have several turns."""
        return bool(self.tools or self.factory)

    @property
    def factories(self) -> dict[str, str]:
        """The factories by name. A single one has an empty name."""
        return {"": self.factory} if isinstance(self.factory, str) else self.factory or {}

    @property
    def references(self) -> list[str]:
        """All the tools and factories."""
        return [*self.tools, *self.factories.values()]
