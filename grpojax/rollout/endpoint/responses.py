"""OpenAI's Responses."""

import itertools
import time
from collections.abc import Iterator

from grpojax.chat.asking import Ask, BadAsk, Reply
from grpojax.chat.messages import text_of
from grpojax.rollout.endpoint import query
from grpojax.rollout.endpoint.query import Failure, Json, Objects, Query, only, take
from grpojax.types import Messages

KEPT_RESPONSES = 256
_ECHOED = "instructions", "max_output_tokens", "previous_response_id", "metadata", "reasoning"


class Response(Query):
    """A request to `/responses`, where a turn is a list of items: thinking, text, then calls."""

    def read(self) -> Ask:
        body = self.body
        if unkept := [x for x in ("conversation", "prompt", "background") if body.get(x)]:
            raise BadAsk(f"`{unkept[0]}` is not served. Send `input`, or `previous_response_id`.")
        earlier = take(body, "previous_response_id", str, None)
        if earlier and earlier not in self.stored:
            problem = f"Previous response with id {earlier!r:.80} not found."
            raise Failure(400, problem, "previous_response_not_found")
        items = take(body, "input", Objects | str, [])
        items = [{"role": "user", "content": items}] if isinstance(items, str) else items
        self._history = [*self.stored.get(earlier, ()), *_messages(items)]
        instructions = take(body, "instructions", str, "")
        system = [{"role": "system", "content": instructions}] if instructions else []
        choice, name = take(body, "tool_choice", str | Json, "auto"), None
        if isinstance(choice, dict):
            choice, name = take(choice, "type", str), take(choice, "name", str, None)
        form = take(take(body, "text", Json, {}), "format", Json, {})
        effort = take(take(body, "reasoning", Json, {}), "effort", str, None)
        tools = take(body, "tools", Objects, [])
        functions = [tool for tool in tools if tool.get("type") == "function"]
        if len(functions) < len(tools):  # Codex adds some to every request.
            query.warn_once("An agent offers tools that are not functions. Those are left out.")
        return Ask(
            messages=query.instructed([*system, *self._history], form),
            tools=query.shown_tools(functions, choice, name),
            max_tokens=query.token_limit(body, "max_output_tokens"),
            template_args=query.template_args(body, effort and effort != "none"),
        )

    def answer(self, reply: Reply) -> Json:
        name, is_cut = f"resp_{reply.id}", reply.finish_reason == "length"
        if self.body.get("store") is not False:
            self._store(name, [*self._history, reply.message])
        return {
            "id": name,
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "error": None,
            "output": list(_items(reply)),
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": reply.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": reply.prompt_tokens + reply.completion_tokens,
            },
            "tools": self.body.get("tools") or [],
            "tool_choice": self.body.get("tool_choice") or "auto",
            "parallel_tool_calls": True,
            **only(self.body, *_ECHOED),
        }

    def events(self, answer: Json) -> Iterator[str]:
        numbers = itertools.count()

        def event(kind: str, **fields: object) -> str:
            return query.event(f"response.{kind}", sequence_number=next(numbers), **fields)

        unknown = dict.fromkeys(["usage", "incomplete_details"])
        begun = answer | unknown | {"status": "in_progress", "output": []}
        yield event("created", response=begun)
        yield event("in_progress", response=begun)
        for index, item in enumerate(answer["output"]):
            place = {"output_index": index, "item_id": item["id"]}
            is_call = item["type"] == "function_call"
            empty: Json = {"arguments": ""} if is_call else {"content": []}
            empty["status"] = "in_progress"
            yield event("output_item.added", output_index=index, item=item | empty)
            if is_call:
                whole = only(item, "name", "arguments")
                yield event("function_call_arguments.delta", **place, delta=item["arguments"])
                yield event("function_call_arguments.done", **place, **whole)
            else:
                [part] = item["content"]
                place["content_index"] = 0
                yield event("content_part.added", **place, part=part | {"text": ""})
                yield event(f"{part['type']}.delta", **place, delta=part["text"], logprobs=[])
                yield event(f"{part['type']}.done", **place, text=part["text"], logprobs=[])
                yield event("content_part.done", **place, part=part)
            yield event("output_item.done", output_index=index, item=item)
        yield event(answer["status"], response=answer)

    def _store(self, name: str, messages: Messages) -> None:
        """Share messages with the last response, so that a history sent again is held once."""
        last = next(reversed(self.stored.values()), [])
        shared = [old if old == new else new for old, new in zip(last, messages, strict=False)]
        self.stored[name] = shared + messages[len(shared) :]
        if len(self.stored) > KEPT_RESPONSES:
            del self.stored[next(iter(self.stored))]


def _messages(items: list[Json]) -> Messages:
    """Make one message of the items of each turn of the model's."""
    messages: Messages = []

    def turn(*later: str) -> Json:
        """Give the turn in hand, or a new one if it has fields that come after this item."""
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & later:
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        kind = take(item, "type", str, "message")
        if kind == "message":
            if (role := take(item, "role", str)) == "assistant":
                turn("content")["content"] = _text(item, "content")
            else:
                messages.append({"role": role, "content": _content(item, "content")})
        elif kind == "reasoning":
            if thinking := _text(item, "content") or _text(item, "summary"):
                turn("reasoning_content", "content", "tool_calls")["reasoning_content"] = thinking
        elif kind == "function_call":
            turn().setdefault("tool_calls", []).append(only(item, "call_id", "name", "arguments"))
        elif kind == "function_call_output":
            result = {
                "tool_call_id": take(item, "call_id", str),
                "content": _content(item, "output"),
            }
            messages.append({"role": "tool", **result})
        else:
            raise BadAsk(f"`input` has an item of the type {kind!r:.60}, which is not read.")
    return messages


def _content(item: Json, field: str) -> str | list[Json]:
    parts = take(item, field, Objects | str, "")
    if isinstance(parts, str) or not parts:
        return parts or ""
    return [{"text": part["text"]} if "text" in part else part for part in parts]


def _text(item: Json, field: str) -> str:
    return text_of(_content(item, field), f"an item's `{field}`")


def _items(reply: Reply) -> Iterator[Json]:
    message, done = reply.message, {"status": "completed"}
    calls = message.get("tool_calls", ())
    if thinking := message.get("reasoning_content"):
        part: Json = {"type": "reasoning_text", "text": thinking}
        yield {"type": "reasoning", "id": f"rs_{reply.id}", "summary": [], "content": [part]}
    if message.get("content") or not calls:
        part = {"type": "output_text", "text": message.get("content", ""), "annotations": []}
        said = {"role": "assistant", "content": [part]}
        yield {"type": "message", "id": f"msg_{reply.id}", **said, **done}
    for number, call in enumerate(calls):
        ids = {"id": f"fc_{reply.id}{number}", "call_id": call["id"]}
        function = {"name": call["function"]["name"], "arguments": query.arguments_text(call)}
        yield {"type": "function_call", **ids, **function, **done}
