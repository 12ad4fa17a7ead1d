"""OpenAI's Chat Completions."""

import json
import time
from collections.abc import Iterator

from grpojax.chat.asking import Ask, BadAsk, Reply
from grpojax.rollout.endpoint import query
from grpojax.rollout.endpoint.query import Json, Objects, Query, only, take


class ChatCompletion(Query):
    """A request to `/chat/completions`. Thinking is `reasoning_content`, as DeepSeek has it."""

    def read(self) -> Ask:
        body = self.body
        if take(body, "n", int, 1) != 1:
            raise BadAsk("`n` can only be 1. Send one request for each answer.")
        if body.get("functions"):
            raise BadAsk("`functions` is not read. Send them as `tools`.")
        choice, name = take(body, "tool_choice", str | Json, "auto"), None
        if isinstance(choice, dict):
            name = take(take(choice, "function", Json, {}), "name", str, None)
            choice = take(choice, "type", str)
        messages = list(map(_message, take(body, "messages", Objects)))
        stop = take(body, "stop", query.Stops | str, [])
        effort = take(body, "reasoning_effort", str, None)
        self._sends_usage = take(body, "stream_options", Json, {}).get("include_usage")
        return Ask(
            messages=query.instructed(messages, take(body, "response_format", Json, {})),
            tools=query.shown_tools(take(body, "tools", Objects, []), choice, name),
            max_tokens=query.token_limit(body, "max_completion_tokens", "max_tokens"),
            stop=[stop] if isinstance(stop, str) else stop,
            template_args=query.template_args(body, effort and effort != "none"),
        )

    def answer(self, reply: Reply) -> Json:
        message = only(reply.message, "role", "content", "reasoning_content")
        reason = reply.finish_reason
        if calls := reply.message.get("tool_calls"):
            message["content"] = message.get("content") or None
            message["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": query.arguments_text(call)}}
                for call in calls
            ]
            reason = "tool_calls" if reason == "stop" else reason
        return {
            "id": f"chatcmpl-{reply.id}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": self.model,
            "choices": [_choice(reason, message=message)],
            "usage": {
                "prompt_tokens": reply.prompt_tokens,
                "completion_tokens": reply.completion_tokens,
                "total_tokens": reply.prompt_tokens + reply.completion_tokens,
            },
        }

    def events(self, answer: Json) -> Iterator[str]:
        [choice] = answer["choices"]
        message = choice["message"]
        deltas = [only(message, "role", "reasoning_content"), only(message, "content")]
        for index, call in enumerate(message.get("tool_calls", ())):
            deltas.append({"tool_calls": [{"index": index, **call}]})
        chunks: list[Json] = [{"choices": [_choice(None, delta=one)]} for one in deltas if one]
        chunks.append({"choices": [_choice(choice["finish_reason"], delta={})]})
        if self._sends_usage:
            chunks.append({"choices": [], "usage": answer["usage"]})
        head = only(answer, "id", "created", "model") | {"object": "chat.completion.chunk"}
        for chunk in chunks:
            yield f"data: {json.dumps(head | chunk)}\n\n"
        yield "data: [DONE]\n\n"


def _choice(finish_reason: str | None, **said: Json) -> Json:
    return {"index": 0, **said, "logprobs": None, "finish_reason": finish_reason}


def _message(sent: Json) -> Json:
    message = {"role": take(sent, "role", str), "content": ""}
    message |= only(sent, "content", "name", "tool_call_id", "reasoning_content", "reasoning")
    if calls := take(sent, "tool_calls", Objects, []):
        message["tool_calls"] = [
            only(call, "id") | only(take(call, "function", Json), "name", "arguments")
            for call in calls
        ]
    return message
