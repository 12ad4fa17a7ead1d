"""What the APIs have in common: reading a request's fields, its tools and the form it asks for."""

import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from typing import Annotated, Any

from pydantic import Field, PositiveInt, TypeAdapter, ValidationError

from grpojax.chat.asking import Ask, BadAsk, ContextFull, OutOfTurns, Reply
from grpojax.chat.messages import text_of
from grpojax.types import Messages

Json = dict[str, Any]
Objects = Annotated[list[Json], Field(fail_fast=True)]
Stops = Annotated[list[str], Field(fail_fast=True, max_length=64)]
log = logging.getLogger(__name__)
_adapter = cache(TypeAdapter)
_INSTRUCTING = "system", "developer"


@dataclass
class Failure(Exception):
    """An answer other than 200. `code` is OpenAI's name for the cause."""

    status: int
    message: str
    code: str | None = None


class Query(ABC):
    """One request in one API. Making it reads the body, or raises ValueError, and changes nothing.

    `stored` has the conversations that a later request with the same key may go on from.
    """

    def __init__(self, body: Json, stored: dict[str, Messages]) -> None:
        self.body, self.stored = body, stored
        self.model: str = take(body, "model", str, "")
        self.streams: bool = take(body, "stream", bool, False)
        self.ask = self.read()

    @abstractmethod
    def read(self) -> Ask:
        """Say what the body asks of the model."""

    @abstractmethod
    def answer(self, reply: Reply) -> Json:
        """Give the whole answer."""

    @abstractmethod
    def events(self, answer: Json) -> Iterator[str]:
        """Give the server-sent events from which a client builds that answer."""

    @staticmethod
    def error(failure: Failure) -> Json:
        """Write a failure in the API's own form. This one is OpenAI's."""
        kind = "invalid_request_error" if failure.status < 500 else "server_error"
        error = {"message": failure.message, "type": kind, "param": None, "code": failure.code}
        return {"error": error}

    @staticmethod
    def refusal(problem: ValueError) -> Failure:
        """Say why a request cannot be answered, in the words that the API's harnesses look for."""
        codes = {ContextFull: "context_length_exceeded", OutOfTurns: "max_turns_exceeded"}
        return Failure(400, str(problem), codes.get(type(problem)))


def take(fields: Mapping[str, Any], name: str, kind: Any, default: Any = ...) -> Any:
    """Give a field of that type. Null counts as missing, which only one with a default may be."""
    if (value := fields.get(name)) is None:
        if default is ...:
            raise BadAsk(f"`{name}` is missing from {fields!r:.60}.")
        return default
    try:
        return _adapter(kind).validate_python(value, strict=True)
    except ValidationError as problem:
        first = problem.errors()[0]
        raise BadAsk(f"`{name}` holds {first['input']!r:.60}: {first['msg']}.") from None


def only(fields: Mapping[str, Any], *names: str) -> Json:
    """Leave out what clients add to a message that they send back, such as `parsed`."""
    return {name: fields[name] for name in names if fields.get(name) is not None}


def token_limit(body: Json, *names: str) -> int | None:
    """Give the first of these limits that is set."""
    return next(filter(None, (take(body, name, PositiveInt, None) for name in names)), None)


def template_args(body: Json, thinks: bool | None) -> Json:
    """Turn thinking on or off if the request says so. `chat_template_kwargs` are as in vLLM."""
    switch = {} if thinks is None else {"enable_thinking": thinks}
    return switch | take(body, "chat_template_kwargs", Json, {})


def shown_tools(tools: Sequence[Json], choice: str, name: str | None) -> list[Json]:
    """Give the tools that the model sees, from functions in any API's spelling.

    A call cannot be forced, since the model must be free to write what it is trained on. With
    `none` it sees no tool, and with a `name` only that one.
    """
    if choice not in ("auto", "none", "required", "any") and not name:
        raise BadAsk(f"`tool_choice` cannot be {choice!r:.40} here. Choose auto, none or a tool.")
    schemas = list(map(_schema, tools))
    if name and not (schemas := [one for one in schemas if one["function"]["name"] == name]):
        raise BadAsk(f"`tool_choice` names {name!r:.60}, which is not among `tools`.")
    if choice not in ("auto", "none"):
        warn_once("An agent's `tool_choice` demands a call. The model may answer without one.")
    return [] if choice == "none" else schemas


def _schema(tool: Json) -> Json:
    kind = take(tool, "type", str, "function")
    if kind != "function" and "input_schema" not in tool:
        raise BadAsk(f"A tool has the type {kind!r:.60}. The model can be given only functions.")
    function = take(tool, "function", Json, tool)
    parameters = take(function, "parameters", Json, take(function, "input_schema", Json, {}))
    described = {
        "name": take(function, "name", str),
        "description": take(function, "description", str, ""),
        "parameters": parameters or {"type": "object", "properties": {}},
    }
    return {"type": "function", "function": described}


def instructed(messages: Messages, form: Json) -> Messages:
    """Leave one system message, the first, as chat templates demand. Later ones become the user's.

    A request for JSON in some `form` is added to it, since nothing constrains the sampling.
    """
    opening = list(takewhile(lambda message: message["role"] in _INSTRUCTING, messages))
    texts = [text_of(message["content"], "a system message") for message in opening]
    if take(form, "type", str, "text") != "text":
        warn_once("An agent demands JSON. The model is asked for it, and may write something else.")
        schema = take(take(form, "json_schema", Json, form), "schema", Json, {"type": "object"})
        written = json.dumps(schema, ensure_ascii=False)
        texts.append(f"Your final answer must be only JSON, with this schema: {written}")
    kept: Messages = [{"role": "system", "content": "\n\n".join(texts)}] if texts else []
    for message in messages[len(opening) :]:
        if message["role"] in _INSTRUCTING:
            message = {"role": "user", "content": message["content"]}
        kept.append(message)
    return kept


def arguments_text(call: Json) -> str:
    """Write a call's arguments as OpenAI's APIs carry them. A lone surrogate stays an escape."""
    text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()


def event(kind: str, **fields: Any) -> str:
    """Write a server-sent event that has a name."""
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"


@cache
def warn_once(text: str) -> None:
    """Tell the user of something that agents ask for in every request, and do not get."""
    log.warning(text)
