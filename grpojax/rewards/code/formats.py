"""Reading a row's tests, from the columns that the public data sets have them in."""

import ast
import base64
import json
import pickletools
import re
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from grpojax.runtime.python_text import syntax_tree
from grpojax.types import Row

_IN_ONE_COLUMN = "input_output", "verification_info", "tests"
_IN_PARTS = (
    *("public_tests", "private_tests", "generated_tests"),
    *("public_test_cases", "private_test_cases"),
)
_MOST_UNPACKED = 2**28
_PICKLES_FRAME = {"PROTO", "FRAME", "MEMOIZE", "BINPUT", "PUT", "STOP"}
_DEFINITIONS = ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom
_Code = TypeVar("_Code", ast.Module, ast.FunctionDef)
_FENCED = re.compile(r"(^[ \t]*)?```[\w+#-]*[ \t\r]*$\n?(.*?)(```[ \t\r]*$|\Z)", re.M | re.S)


class Program(NamedTuple):
    """A test that runs the solution on standard input."""

    stdin: str
    expected: str


class Call(NamedTuple):
    """A test that calls a function with JSON data. Any result among `accepted` is right."""

    function: str
    arguments: list[Any]
    accepted: list[Any]


class Equation(NamedTuple):
    """`assert f(literals) == literal`, which needs no process to run the assertion in."""

    call: str
    expected: Any


@dataclass(frozen=True, kw_only=True)
class Tests:
    """A row's tests, all of one kind. One that is text is Python, and passes unless it raises."""

    cases: Sequence[Program | Call | Equation | str]
    setup: str = ""
    """Python that runs before the cases that are text."""
    stub: str = ""
    """The prompt's code, which a completion may continue."""
    helpers: str = ""
    """What that code defines. The solution and the tests each get their own."""
    entry: str = ""
    """The solution's one name that the tests may use, if the row says which."""

    def packages(self) -> Iterator[str]:
        """Name what the row's own code begins by importing."""
        for node in [*_parsed(self.helpers).body, *_parsed(self.setup).body]:
            if isinstance(node, ast.Import):
                yield from (one.name.partition(".")[0] for one in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module:
                yield node.module.partition(".")[0]


def code_in(text: str) -> str:
    """Give the last fenced block, or else all of the text."""
    blocks = list(_FENCED.finditer(text))
    if not blocks:
        return text
    margin, code, _ = (last := ([one for one in blocks if one[3]] or blocks)[-1]).groups("")
    if not last[3] and not code.strip():  # It closes a block that the prompt opened.
        return text[: last.start()]
    return "\n".join(line.removeprefix(margin) for line in code.split("\n"))


def read_tests(row: Row) -> Tests:
    """Find the tests, or raise a ValueError that says what is wrong with them."""
    try:
        tests = _tests(row)
    except KeyError as error:
        raise ValueError(f"they lack the field {error}") from None
    except (TypeError, AttributeError, RecursionError, MemoryError) as error:
        raise ValueError(f"they are in no known form ({error})") from None
    if not tests.cases:
        raise ValueError("there are none")
    return tests


def _tests(row: Row) -> Tests:
    columns = row.columns
    if columns.get("test") and columns.get("entry_point"):
        return _checks(columns["test"], columns["entry_point"].strip(), columns.get("prompt"))
    if columns.get("test_list"):
        setup = [*_listed(columns.get("test_imports")), columns.get("test_setup_code") or ""]
        return _assertions(_listed(columns["test_list"]), "\n".join(setup))
    parts = [columns[name] for name in _IN_PARTS if columns.get(name)]
    parts = parts or [columns[name] for name in _IN_ONE_COLUMN if columns.get(name)][:1]
    if not parts and not row.answer:
        names = ", ".join(["test with entry_point", "test_list", *_IN_ONE_COLUMN, *_IN_PARTS])
        raise ValueError(f"it has none of the columns {names} and ground_truth")
    function = None
    if "func_name" in str(columns.get("metadata")):
        function = _unpacked(columns["metadata"]).get("func_name")
    cases: list[Any] = []
    for part in map(_unpacked, parts or [row.answer]):
        if isinstance(part, Mapping) and part.get("assert_case"):
            return _assertions(_listed(part["assert_case"]), "")
        cases += _pairs(part, function)
    return Tests(cases=cases)


def _pairs(part: Any, function: str | None) -> list[Program | Call]:
    """Read inputs with their outputs: as two lists, or as a list of pairs."""
    if isinstance(part, list):
        return [_pair(one["input"], one["output"], _function_of(one, function)) for one in part]
    if "test_cases" in part:
        if not (language := part.get("language") or "python").lower().startswith("python"):
            raise ValueError(f"they are for {language:.20}, and only Python is run")
        return _pairs(_listed(part["test_cases"]), function)
    inputs, outputs = (part[name if name in part else f"{name}s"] for name in ("input", "output"))
    if not (isinstance(inputs, list) and isinstance(outputs, list)) or len(inputs) != len(outputs):
        raise ValueError("their inputs and outputs are not two lists of one length")
    function = _function_of(part, function)
    return [_pair(*pair, function) for pair in zip(inputs, outputs, strict=True)]


def _function_of(test: Mapping[str, Any], function: str | None) -> str | None:
    function = test.get("fn_name") or function
    if test.get("testtype") == "functional" and not function:
        raise ValueError("they call a function, but `metadata` has no func_name")
    if function and not function.isidentifier():
        raise ValueError(f"{function!r:.60} is no function's name")
    return None if test.get("testtype") == "stdin" else function


def _pair(given: Any, wanted: Any, function: str | None) -> Program | Call:
    if not function:
        return Program(_lines(given), _lines(wanted))
    if isinstance(given, str):  # LiveCodeBench has a line of JSON for each argument.
        arguments = [json.loads(line) for line in given.split("\n") if line.strip()]
        return Call(function, arguments, [json.loads(wanted)])
    arguments, wanted = json.loads(json.dumps([[*given], wanted]))
    is_wrapped = isinstance(wanted, list) and len(wanted) == 1  # As in much of APPS, but not all.
    return Call(function, arguments, [wanted, wanted[0]] if is_wrapped else [wanted])


def _lines(text: str | list[Any]) -> str:
    if not isinstance(text, str | list):
        raise ValueError(f"a program's input and output must be text, not {text!r:.60}")
    return text if isinstance(text, str) else "".join(f"{line}\n" for line in text)


def _assertions(cases: list[str], setup: str) -> Tests:
    imports = [case for case in cases if re.fullmatch(r"(import|from) [^;\n]*\n?", case)]
    cases, setup = [case for case in cases if case not in imports], "\n".join([*imports, setup])
    statements = [node for case in cases for node in _testing(_parsed(case)).body]
    is_plain = not _parsed(setup).body and len(statements) == len(cases)
    return Tests(cases=(is_plain and _equations(statements)) or cases, setup=setup)


def _checks(test: str, entry: str, prompt: Any) -> Tests:
    """Read HumanEval's form. A `check` that has only assertions is one test for each of them."""
    _parsed(f"check({entry})")
    top = _parsed(test).body
    found = [one for one in top if isinstance(one, ast.FunctionDef) and one.name == "check"]
    if not found or len(found[-1].args.args) != 1:
        raise ValueError("`test` does not define check(candidate)")
    body, candidate = _testing(found[-1]).body, found[-1].args.args[0].arg
    name = re.split(r"\W", entry)[0]
    own = entry.replace(name, "__entry__", 1)  # It may itself be named `check`.
    cases: list[Any] = [f"check({own})"]
    if all(isinstance(node, ast.Assert) for node in body):
        body = [node for node in body if not isinstance(vars(node)["test"], ast.Constant)]
        is_plain = all(isinstance(node, (*_DEFINITIONS, ast.Assign)) for node in top)
        cases = _equations(body, {candidate: entry}) if is_plain else []
        cases = cases or [f"{candidate} = {own}\n{ast.unparse(node)}" for node in body]
    stub = code_in(prompt) if isinstance(prompt, str) else ""
    return Tests(cases=cases, setup=test, stub=stub, helpers=_helpers(stub), entry=name)


def _testing(code: _Code) -> _Code:
    if not any(isinstance(node, ast.Assert | ast.Call) for node in ast.walk(code)):
        raise ValueError(f"{ast.unparse(code)!r:.60} tests nothing")
    return code


def _equations(statements: list[ast.stmt], names: dict[str, str] | None = None) -> list[Equation]:
    """Give nothing unless all are such. `names` has the only functions allowed, and their own."""
    found = []
    for statement in statements:
        match statement:
            case ast.Assert(ast.Compare(ast.Call(ast.Name(name)) as call, [ast.Eq()], [expected])):
                try:
                    for argument in [*call.args, *(one.value for one in call.keywords)]:
                        ast.literal_eval(argument)
                    call_text = (names[name] if names else name) + ast.unparse(call)[len(name) :]
                    found.append(Equation(call_text, ast.literal_eval(expected)))
                except (ValueError, KeyError):
                    return []
            case _:
                return []
    return found


def _helpers(stub: str) -> str:
    """Keep what a prompt defines, if it is code. Its last function may lack a body."""
    for ending in ("", "\n\tpass", "\n        pass"):
        try:
            body = _parsed(stub + ending).body
        except ValueError:
            continue
        if any(isinstance(node, _DEFINITIONS) for node in body):
            return stub + ending
    return ""


def _parsed(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return syntax_tree(source)
    except SyntaxError as error:
        raise ValueError(f"they are not Python: {error.msg} in {error.text!r:.80}") from None


def _listed(value: Any) -> list[Any]:
    if not isinstance(found := _unpacked(value or []), list):
        raise ValueError(f"{value!r:.60} is not a list")
    return found


def _unpacked(value: Any) -> Any:
    """Read JSON text, or LiveCodeBench's base64 of zlib of a pickle of such text.

    The pickle is never loaded. Its instructions are only listed, and all but a text are refused.
    """
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(("[", "{")):
        return json.loads(value)
    try:
        pickled = zlib.decompressobj().decompress(base64.b64decode(value), _MOST_UNPACKED)
        steps = (x for x in pickletools.genops(pickled) if x[0].name not in _PICKLES_FRAME)
        ((step, text, _),) = steps
    except (ValueError, zlib.error):
        step = None
    if not step or "UNICODE" not in step.name:
        raise ValueError(f"{value!r:.60} is neither JSON nor a packed text of under 256 MB")
    return json.loads(str(text))
