"""An endpoint on the episodes' loop, and the official clients as an agent would use them."""

import json
from contextlib import ExitStack, contextmanager

import anthropic
import openai

from grpojax.rollout.endpoint.server import Endpoint
from grpojax.runtime.awaiting import begun
from tests.chat import WEATHER

REFUSED = openai.BadRequestError, anthropic.BadRequestError
QUESTION = {"role": "user", "content": "Is it cold in Malmö?"}


def on_loop(function, *arguments):
    async def work():
        return function(*arguments)

    return begun(work(), "episodes").result(10)


@contextmanager
def serving(speaker, **options):
    """Give the access to a speaker, and a function that ends its episode."""
    endpoint = Endpoint(**options)
    begun(endpoint.start(), "episodes").result()
    episode = ExitStack()
    try:
        yield episode.enter_context(endpoint.opened(speaker)), lambda: on_loop(episode.close)
    finally:
        begun(endpoint.close(), "episodes").result(10)
        episode.close()


class ChatAgent:
    """`say` gives a turn's text, thinking and calls. The history has the library's own objects."""

    def __init__(self, access, **options):
        self.api = openai.OpenAI(base_url=access.base_url, api_key=access.api_key, **options)
        self.history = [{"role": "system", "content": "Be brief."}, QUESTION]

    def say(self, streams=False, **keys):
        tool = WEATHER | {"function": WEATHER["function"] | {"strict": True}}
        keys = {"model": "any", "messages": self.history, "tools": [tool], **keys}
        if streams:
            usage = {"include_usage": True}
            with self.api.chat.completions.stream(**keys, stream_options=usage) as stream:
                self.answer = stream.get_final_completion()
        else:
            self.answer = self.api.chat.completions.create(**keys)
        message, usage = self.answer.choices[0].message, self.answer.usage
        self.history.append(message)
        self.usage = usage.prompt_tokens, usage.completion_tokens
        self.reason = self.answer.choices[0].finish_reason
        calls = message.tool_calls or []
        self.history += [{"role": "tool", "tool_call_id": x.id, "content": "Yes."} for x in calls]
        called = [(x.function.name, json.loads(x.function.arguments)) for x in calls]
        return message.content or "", getattr(message, "reasoning_content", ""), called


class ResponsesAgent:
    def __init__(self, access, **options):
        self.api = openai.OpenAI(base_url=access.base_url, api_key=access.api_key, **options)
        self.history = [QUESTION]

    def say(self, streams=False, **keys):
        tools = [{"type": "function", "strict": True, **WEATHER["function"]}]
        keys = {"model": "any", "input": self.history, "instructions": "Be brief.", **keys}
        if streams:
            with self.api.responses.stream(**{"tools": tools, **keys}) as stream:
                deltas = [x.delta for x in stream if x.type == "response.output_text.delta"]
                self.answer = stream.get_final_response()
            assert "".join(deltas) == self.answer.output_text
        else:
            self.answer = self.api.responses.create(**{"tools": tools, **keys})
        output, usage = self.answer.output, self.answer.usage
        self.usage, self.reason = (usage.input_tokens, usage.output_tokens), self.answer.status
        calls = [item for item in output if item.type == "function_call"]
        self.results = [
            {"type": "function_call_output", "call_id": x.call_id, "output": "Yes."} for x in calls
        ]
        self.history += [*output, *self.results]
        thinking = "".join(item.content[0].text for item in output if item.type == "reasoning")
        called = [(call.name, json.loads(call.arguments)) for call in calls]
        return self.answer.output_text, thinking, called


class MessagesAgent:
    def __init__(self, access, **options):
        self.api = anthropic.Anthropic(base_url=access.base_url, api_key=access.api_key, **options)
        self.history = [QUESTION]

    def say(self, streams=False, **keys):
        function = WEATHER["function"]
        tool = {key: function[key] for key in ("name", "description")}
        keys = {
            "model": "any",
            "messages": self.history,
            "system": "Be brief.",
            "max_tokens": 999,
            "tools": [tool | {"input_schema": function["parameters"]}],
            "thinking": {"type": "adaptive"},
            **keys,
        }
        if streams:
            with self.api.messages.stream(**keys) as stream:
                self.answer = stream.get_final_message()
        else:
            self.answer = self.api.messages.create(**keys)
        blocks, usage = self.answer.content, self.answer.usage
        self.usage, self.reason = (usage.input_tokens, usage.output_tokens), self.answer.stop_reason
        self.history.append({"role": "assistant", "content": blocks})
        calls = [block for block in blocks if block.type == "tool_use"]
        if calls:
            told = [{"type": "tool_result", "tool_use_id": x.id, "content": "Yes."} for x in calls]
            self.history.append({"role": "user", "content": told})
        text = "".join(block.text for block in blocks if block.type == "text")
        thinking = "".join(block.thinking for block in blocks if block.type == "thinking")
        return text, thinking, [(call.name, call.input) for call in calls]


AGENTS = [ChatAgent, ResponsesAgent, MessagesAgent]
