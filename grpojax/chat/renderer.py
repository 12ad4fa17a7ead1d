"""What a chat template writes for a turn of the model's, and between two of them.

A branch only ever grows at its end. A template may rewrite earlier turns, as Qwen3's drops their
thinking, so its text for a longer conversation is never compared with that for a shorter one.
Instead the model's last turn is replaced by a mark, and all that follows the mark is taken.
"""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from grpojax.chat.schemas import Schema
from grpojax.chat.template import MARK, TRIAL_TOOL
from grpojax.chat.tokenizer import Tokenizer
from grpojax.errors import Refusal
from grpojax.model_input import ModelInput
from grpojax.runtime.pictures import Picture
from grpojax.types import Episode, Messages, Row

_OTHER_TEMPLATE = "Name another template in data.chat_template."


class Renderer:
    """`messages` are always those after a row's prompt. Faults are raised as ValueError.

    The texts that it gives are shielded. `closings` are the texts of the tokens that end a turn.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop_ids: Collection[int],
        tools_of: Callable[[Row], list[Schema]] | None = None,
    ) -> None:
        self._tokenizer, self._template, self.stop_ids = tokenizer, tokenizer.template, stop_ids
        self._tools_of = tools_of or tokenizer.template.tools_of
        texts = (tokenizer.inner.decode([token]) for token in sorted(stop_ids))
        self.closings = list(filter(None, texts))
        self._closing = re.compile("|".join(map(re.escape, self.closings)) or "(?!)")

    def texts(self, episodes: Sequence[Episode]) -> list[str]:
        """Decode each one's last branch."""
        unclosed = (self.unclosed(one.last_branch.ids, one.finish_reason) for one in episodes)
        return self._tokenizer.decode(list(unclosed))

    def unclosed(self, ids: np.ndarray, finish_reason: str) -> np.ndarray:
        """Give what the model wrote, without any token that ended it."""
        is_closed = finish_reason == "stop" and len(ids) and ids[-1] in self.stop_ids
        return ids[:-1] if is_closed else ids

    def check_results(self, row: Row) -> None:
        """Refuse a template that cannot show a call's result."""
        call = {"function": {"name": TRIAL_TOOL["function"]["name"].upper()}}
        result = {"role": "tool", "name": call["function"]["name"], "content": "8163524907"}
        try:
            self.between(row, [{"role": "assistant", "tool_calls": [call]}, result])
        except ValueError as problem:
            raise Refusal(f"The model cannot be given tools' results: {problem}") from None

    def reply(self, row: Row, messages: Messages, last_token: int) -> ModelInput:
        """Encode what stands between the model's last turn and its next.

        That begins with the turn's closing token, unless the model has sampled one.
        """
        closing, text = self.between(row, messages)
        # The closing token is encoded too, as some tokenizers treat a text's beginning specially.
        return self.encoded(closing + text, row.pictures).after(self.is_closed(closing, last_token))

    def encoded(self, text: str, pictures: Sequence[Picture] = ()) -> ModelInput:
        """Encode a rendered text, which may hold half of a surrogate pair."""
        return self._tokenizer.input(text.encode(errors="replace").decode(), pictures)

    def is_closed(self, closing: str, last_token: int) -> bool:
        """Tell whether the model has ended its turn itself, where the template writes `closing`."""
        return bool(closing) and last_token in self.stop_ids

    def between(self, row: Row, messages: Messages) -> tuple[str, str]:
        """Give the last turn's closing token, and the text from there to the next turn."""
        last = max(n for n, message in enumerate(messages) if message["role"] == "assistant")
        shown = [
            _stand_in(message, MARK if n == last else "…", self._template.writes_calls)
            if message["role"] == "assistant"
            else message
            for n, message in enumerate(messages)
        ]
        _, mark, after = self.whole(row, shown, asks=True).partition(MARK)
        end = self._closing.search(after)
        if not mark or (not end and "tool_calls" in shown[last]):
            raise ValueError(
                f"the chat template shows no call, or no end of one. {_OTHER_TEMPLATE}"
            )
        closing, text = (end[0], after[end.end() :]) if end else ("", after)
        self._template.check_shown(messages[last + 1 :], text)
        return closing, text

    def turn(self, row: Row, messages: Messages, closing: str = "") -> str:
        """Give the last message as the model would have to write it, with any other `closing`."""
        *earlier, message = messages
        message = self._with_thinking_placed(message)
        asking = self.whole(row, earlier, True)
        whole = self.whole(row, [*earlier, message], False)
        if not whole.startswith(before := asking):
            # Mistral's puts the system message before the last turn only while that is a user's.
            marked = self.whole(row, [*earlier, {"role": "assistant", "content": MARK}], False)
            before = marked.partition(MARK)[0].rstrip(" ")
            if not (whole.startswith(before) and before.endswith(asking[-8:])):
                raise ValueError(
                    "the chat template begins an assistant's message otherwise than it asks for "
                    "one. If the row has thinking, the template must be set to think, and else "
                    "not: see `enable_thinking`, in data.template_args or as a column. "
                    f"Or: {_OTHER_TEMPLATE}"
                )
        text = whole[len(before) :]
        end = self._closing.search(text)
        text = text[: end.start()] if end else text.rstrip()
        self._template.check_shown([message], text, with_thinking=True)
        return text + (closing or (end[0] if end else self.end_of_text()))

    def _with_thinking_placed(self, message: dict[str, Any]) -> dict[str, Any]:
        """OLMo's template knows `<think>`, and expects it in a message's text."""
        template, rest = self._template, dict(message)
        thinking = rest.pop("reasoning_content", "")
        if not thinking or any(map(template.reads_field, ("reasoning_content", "thinking"))):
            return message
        if "<think>" not in template.source:
            raise ValueError(
                f"the chat template leaves {thinking!r:.60} out: it has no place for thinking "
                "(`reasoning_content`, `reasoning` or `thinking`). Remove that from the row. "
                f"Or: {_OTHER_TEMPLATE}"
            )
        shielded = template.control.shield(thinking)
        return rest | {"content": f"<think>\n{shielded}\n</think>\n\n{message['content']}"}

    def end_of_text(self) -> str:
        """Give the token that ends a turn where no template does."""
        if not (token := self._tokenizer.inner.eos_token or next(iter(self.closings), "")):
            raise ValueError("the tokenizer has no token that ends a text.")
        return str(token)

    def whole(self, row: Row, messages: Messages, asks: bool = True) -> str:
        """Render the prompt and the messages anew, as a server would."""
        template = self._template
        turns = template.turns(row)
        if turns[-1]["role"] == "assistant":  # The model's first turn went on from that.
            turns = turns[:-1]
        tools, arguments = self._tools_of(row), template.arguments(row)
        try:
            return template.apply([*turns, *messages], tools, asks, arguments)
        except Exception as error:
            raise ValueError(f"the chat template failed: {error}. {_OTHER_TEMPLATE}") from None


def _stand_in(message: dict[str, Any], text: str, with_calls: bool) -> dict[str, Any]:
    """Keep the calls' names, which some templates repeat before the results, and nothing else."""
    if not (with_calls and (calls := message.get("tool_calls"))):
        return {"role": "assistant", "content": text}
    made = [
        {
            **call,
            "type": "function",
            "function": {"name": call["function"]["name"], "arguments": {"x": text}},
        }
        for call in calls
    ]
    return {"role": "assistant", "content": "", "tool_calls": made}
