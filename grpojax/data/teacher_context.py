"""Self-distillation's prompts: a row's own, with the text that only the teacher sees."""

from dataclasses import replace

from grpojax.chat.tokenizer import Tokenizer
from grpojax.data.conversations import as_text
from grpojax.data.rows import look_up
from grpojax.errors import Refusal
from grpojax.model_input import ModelInput
from grpojax.runtime.views import View
from grpojax.types import Prompt, Row


class TeacherContext:
    """Adds a column's text to prompts.

    In a chat the text follows the user's last message, after a blank line. A prompt of plain text
    is continued by the completion, so there it goes in front.
    """

    def __init__(self, tokenizer: Tokenizer, column: str) -> None:
        self._tokenizer, self._column = tokenizer, column

    def __call__(self, prompt: Prompt) -> ModelInput:
        """Give what the teacher reads in place of a prompt's."""
        return self._tokenizer.prompts([self._shown(prompt.row)], "data")[0].input

    def rows(self, rows: View[Row]) -> View[Row]:
        """Give the rows as the teacher sees them."""
        return rows.changed(self._shown, f" with {self._column}")

    def _shown(self, row: Row) -> Row:
        text = look_up(row.columns, self._column)
        text = as_text(text, self._column) if text == text else None  # A missing value may be NaN.
        if not (isinstance(text, str) and text.strip()):
            raise Refusal(
                f"{row.origin}: algorithm.teacher_context {self._column!r} must be text, not "
                f"{text!r:.60}. The row has {list(row.columns)!s:.300}."
            )
        row = replace(row, origin=f"{row.origin}, with its {self._column!r}")
        if not self._tokenizer.template.is_chat(row):
            return replace(row, prompt=f"{text}\n\n{row.prompt}")
        turns = list(row.messages)
        last = max((n for n, turn in enumerate(turns) if turn["role"] == "user"), default=0)
        turns[last] = {**turns[last], "content": f"{turns[last].get('content', '')}\n\n{text}"}
        return replace(row, prompt=turns)
