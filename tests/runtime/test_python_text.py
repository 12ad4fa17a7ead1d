import ast
import gc

import pytest

from grpojax.runtime.python_text import literal


def test_a_literal_is_read_although_something_else_parses_meanwhile():
    rows, parses = [[n, str(n)] for n in range(3000)], []

    def parse_once(*_):
        if not parses:
            parses.append(ast.parse("1"))

    text, thresholds = f" {rows}", gc.get_threshold()
    gc.collect()
    gc.set_threshold(700)
    gc.callbacks.append(parse_once)
    try:
        assert literal(text) == rows
    finally:
        gc.callbacks.remove(parse_once)
        gc.set_threshold(*thresholds)
    assert parses


def test_code_is_no_literal():
    with pytest.raises(ValueError, match="malformed"):
        literal("print(1)")
