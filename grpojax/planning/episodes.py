"""Checking, before weights load, that episodes can be played with this template on these rows."""

from collections.abc import Sequence

from grpojax.chat.parser import Parser
from grpojax.chat.renderer import Renderer
from grpojax.chat.tokenizer import Tokenizer
from grpojax.config.schema import Config
from grpojax.data.prompts import Prompts
from grpojax.environments.catalog import Catalog
from grpojax.errors import Refusal
from grpojax.types import Row


def parser_for(
    catalog: Catalog, tokenizer: Tokenizer, renderer: Renderer, rows: Sequence[Row]
) -> Parser | None:
    """Give the parser of the model's turns, if there is an environment."""
    if not catalog.config.is_set:
        return None
    if catalog.config.agent:
        if not tokenizer.inner.chat_template:
            raise Refusal("An agent needs a chat template: the model's, or data.chat_template.")
        return Parser(tokenizer, renderer.closings, None)
    catalog.check(rows)
    for row in rows:
        if not tokenizer.template.is_chat(row):
            raise Refusal(
                f"{row.origin}: an environment needs data.chat, a chat template (the model's, or "
                "data.chat_template), and prompts that are not in that template yet."
            )
    if with_tools := next(filter(catalog.schemas, rows), None):
        renderer.check_results(with_tools)
    is_read = with_tools or catalog.config.parser != "auto"
    return Parser(tokenizer, renderer.closings, catalog.config.parser if is_read else None)


def longest_prompt(config: Config, prompts: Prompts) -> int:
    """Count the tokens that a prompt may have. What an environment adds is not known yet."""
    if config.environment.brings_its_task:
        return config.data.max_prompt_tokens
    return int(prompts.lengths.max())
