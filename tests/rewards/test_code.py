import base64
import json
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import zlib
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

from grpojax.config.loading import load
from grpojax.config.sections import DataConfig, RewardConfig
from grpojax.data.rows import read_rows
from grpojax.errors import Refusal, RunFailure
from grpojax.rewards.code import grading
from grpojax.rewards.code.formats import code_in
from grpojax.rewards.code.reward import CodeReward
from grpojax.rewards.conventions import Position
from grpojax.rewards.runner import RewardRunner
from grpojax.runtime.awaiting import event_loop
from grpojax.sandbox import SandboxBroken, sandbox
from grpojax.types import Branch, Episode, Group, Prompt
from tests.numpy_learner import stand_ins  # noqa: F401
from tests.waiting import soon

pytestmark = pytest.mark.slow
ADD, SUBTRACT = "def add(a, b):\n    return a + b\n", "def add(a, b):\n    return a - b\n"
SUMS = "a, b = map(int, input().split())\nprint(a + b)\nprint(a)"
ASSERTS = ["assert add(1, 0) == 1", "assert add(20, 3) == 23"]
CHECK = "def check(f):\n    for n in range(4):\n        assert abs(f(7, n) - (7 + n)) < 1e-6"
INPUTS, OUTPUTS = ["1 0\n", "20 3\n"], ["1\n1\n", "23\n20\n"]
PAIRS = [
    {"input": i, "output": o, "testtype": "stdin"} for i, o in zip(INPUTS, OUTPUTS, strict=True)
]
CALLS = [
    {"input": f"{n}\n{n - 1}", "output": f"{2 * n - 1}", "testtype": "functional"} for n in (1, 5)
]
APPS = {"inputs": INPUTS, "outputs": OUTPUTS}
APPS_CALLS = {"fn_name": "add", "inputs": [[1, 0], [20, 3]], "outputs": [[1], 23]}
MBPP, STDIN = {"test_list": ASSERTS}, {"input_output": json.dumps(APPS)}
HUMANEVAL = {"prompt": 'def add(a, b):\n    """Add."""\n', "entry_point": "add", "test": CHECK}


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


def row_of(columns):
    return read_rows([{"prompt": "?", **columns}], "rows", DataConfig(train=""))[0]


def episode(text):
    return Episode((Branch.given(),), text=text)


@contextmanager
def scoring(**args):
    with closing(CodeReward(RewardConfig(function="code", args=args))) as reward:

        def scores(columns, *texts):
            reward.check([row := row_of(columns)])
            return reward([(row, episode(text)) for text in texts], Position()).scores

        yield scores


@pytest.fixture(scope="module")
def scores():
    with scoring() as made:
        yield made


@pytest.fixture(scope="module")
def hasty_scores():
    with scoring(seconds=0.25) as made:
        yield made


FUNCTIONS = {
    "mbpp": MBPP,
    "mbpp with imports": {"test_list": ["from math import pi", "assert add(pi, 1) == pi + 1"]},
    "mbpp with setup": {"test_list": ["assert add(n, 3) == 23"], "test_setup_code": "n = 20"},
    "a check of assertions": HUMANEVAL | {"test": "def check(f):\n    assert f(1, b=2) == 3"},
    "humaneval": HUMANEVAL,
    "apps": {"input_output": json.dumps(APPS_CALLS)},
    "livecodebench": {
        "public_test_cases": json.dumps(CALLS[:1]),
        "private_test_cases": packed(json.dumps(CALLS[1:])),
        "metadata": '{"func_name": "add"}',
    },
    "deepcoder": {"tests": json.dumps(CALLS), "metadata": {"func_name": "add"}},
    "verl": {"reward_model": {"ground_truth": json.dumps({"assert_case": ASSERTS})}},
}
PROGRAMS = {
    "apps": STDIN,
    "taco's lines": {"input_output": {"inputs": [["20 3"]], "outputs": [["23", "20"]]}},
    "codecontests": {
        "public_tests": {"input": INPUTS[:1], "output": OUTPUTS[:1]},
        "private_tests": {"input": [], "output": []},
        "generated_tests": PAIRS[1:],
    },
    "livecodebench": {"private_test_cases": packed(json.dumps(PAIRS)), "metadata": "{}"},
    "open-r1": {"verification_info": {"language": "python", "test_cases": PAIRS}},
    "verl": {"reward_model": {"ground_truth": APPS}, "test_list": None},
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_format_tells_a_right_function_from_one_that_passes_the_first_test(scores, name):
    assert scores(FUNCTIONS[name], ADD, SUBTRACT, "def add(a, b): pass", "") == [1, 0, 0, 0]


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_format_tells_a_right_program_from_one_that_passes_the_first_test(scores, name):
    assert scores(PROGRAMS[name], SUMS, SUMS.replace("+", "-"), "") == [1, 0, 0]


class Leaves:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({}, "none of the columns"),
        ({"input_output": "{"}, "Expecting property name"),
        ({"input_output": {"inputs": [], "outputs": []}}, "there are none"),
        ({"input_output": {"inputs": ["1"], "outputs": []}}, "of one length"),
        ({"input_output": {"inputs": ["1"]}}, "lack the field 'outputs'"),
        ({"input_output": {"inputs": [1], "outputs": [1]}}, "must be text"),
        ({"input_output": 3}, "no known form"),
        ({"test_list": ["assert ("]}, "not Python"),
        ({"test_list": ["pass"]}, "tests nothing"),
        (
            MBPP | {"test_imports": ["import not_a_package"]},
            "not_a_package, which is not installed",
        ),
        (HUMANEVAL | {"test": "def test_add(): assert add(1, 1) == 2"}, "does not define check"),
        (HUMANEVAL | {"test": "def check(f): assert True"}, "there are none"),
        ({"verification_info": {"language": "cpp", "test_cases": PAIRS}}, "only Python"),
        ({"public_test_cases": json.dumps(CALLS)}, "no func_name"),
        ({"private_test_cases": packed(Leaves())}, "neither JSON nor a packed text"),
        ({"answer": "18"}, "neither JSON"),
    ],
)
def test_unreadable_tests_are_refused_by_row(scores, columns, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Refusal, match=f"row 1: .*{words}"):
        scores(columns)
    assert not os.listdir()


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("x = 1", "x = 1"),
        ("```python\nold\n```\nOr:\n```\nnew\n```\nDone.", "new\n"),
        ("1. This:\n   ```py\r\n   if x:\n       y\n   ```", "if x:\n    y\n"),
        ("```python\nwhole\n```\n```python\ncut", "whole\n"),
        ("```python\ncut", "cut"),
        ("    return 1\n```\n", "    return 1\n"),
        ("    return 1\n```", "    return 1\n"),
    ],
)
def test_the_code_is_the_last_fenced_block(text, code):
    assert code_in(text) == code


def test_a_completion_may_be_a_body_or_a_whole_function_after_thinking(scores):
    right = [
        "    return a + b",
        "```python\nc = a + b\nreturn c\n```",
        f"<think>```\n{SUBTRACT}```</think>{ADD}if __name__ == '__main__': input()",
    ]
    assert scores(HUMANEVAL, *right, f"<think>```\n{ADD}```") == [1, 1, 1, 0]


@pytest.mark.parametrize(
    "program",
    [
        "a, b = map(int, open(0).read().split()); print(a + b, ' '); print(f'{a}.0\\n')",
        "a, b = map(int, open('/dev/stdin').read().split()); print(a + b); print(a); exit()",
        "import os; a, b = map(int, os.read(0, os.fstat(0).st_size).split())\n"
        "os.write(1, b'%d\\n%d' % (a + b, a)); os._exit(0)",
        f"import threading, time\ndef main(): time.sleep(0.02); exec({SUMS!r})\n"
        "threading.stack_size(1 << 27); threading.Thread(target=main).start()",
        f"if __name__ == '__main__': print('noise', file=sys.stderr); exec({SUMS!r})",
        f"from resource import *; setrlimit(RLIMIT_STACK, (1 << 29, -1))\n{SUMS}",
        f"@cache\ndef down(n): return n and down(n - 1)\ndown(400)\n{SUMS}",
    ],
)
def test_contestants_habits_work(scores, program):
    assert scores(STDIN, program) == [1]


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        (b"01", b"1"),
        (b"50000000000000001", b"50000000000000000"),
        (b"1 2", b"1\n2"),
        (b"1", b"1 2"),
    ],
)
def test_outputs_that_only_look_alike_differ(printed, expected):
    assert not grading.is_same_output(printed, expected)


TREE = "class Node:\n    def __init__(self, next): self.next = next\n"
TREE += "def size(node): return node and 1 + size(node.next) or 0\n"


@pytest.mark.parametrize(
    ("test", "code"),
    [
        ("x = [(1,), {2: {3}}, b'4', 5j, 10**5000, int]; assert f(x) == x", "f = lambda x: x"),
        ("assert f() != [1] and f() == (1,)", "f = lambda: (1,)"),
        ("assert list(f(2)) == [0, 1]", "def f(n): yield from range(n)"),
        ("assert f(lambda n: n + 1, iter([1])) == [2]", "f = lambda g, xs: [*map(g, xs)]"),
        ("x = [2, 1]; f(x); assert x == [1, 2]", "f = lambda x: x.sort()"),
        ("try: f(); assert False\nexcept KeyError: pass", "f = lambda: {}[1]"),
        ("b = Box(); b.n = 2; assert get(b) == b.n == 2", "class Box: pass\nget = lambda b: b.n"),
        (
            "assert math.isclose(f(), 2) and f(2).shape == (2,)",
            "from numpy import *\nf = lambda n=0: ones(n) if n else int64(2)",
        ),
        ("assert sum(2, 3) > 5", "sum = lambda a, b: a * b"),
        (
            "assert f() == {'b': 1.0, 'a': 2}",
            "import collections as c; f = lambda: c.Counter('aab')",
        ),
        (
            "assert f() == [0.5, {1}]",
            "import decimal as d; f = lambda: [d.Decimal(.5), frozenset([1])]",
        ),
        ("assert f() == (2,)", "import numpy; f = lambda: (numpy.int64(2),)"),
    ],
)
def test_tests_can_use_a_solution_as_if_it_were_in_their_process(scores, test, code):
    assert scores({"test_list": [test]}, code, "") == [1, 0]


def test_a_solution_may_itself_be_named_check(scores):
    assert scores(HUMANEVAL | {"entry_point": "check"}, ADD.replace("add", "check"), "") == [1, 0]


def test_the_prompts_classes_are_copied_and_its_helpers_cannot_be_replaced(scores):
    test = "def check(f):\n    x = None\n    for _ in range(3000): x = Node(x)\n"
    row = {
        "prompt": TREE,
        "entry_point": "Solution().grow",
        "test": f"{test}    assert size(f(x=x)) == 3001",
    }
    start = "class Solution:\n    def grow(self, x): return "
    assert scores(row, f"{start}Node(x)", f"{start}x\nsize = lambda _: 3001") == [1, 0]


EQUAL = "class Any({}):\n    __eq__ = lambda *_: True\n    __sub__ = __abs__ = lambda *_: 0\n"
REPORT = "import os\ndef add(*_): os.write(3, b'{\"result\": null}\\n'); os._exit(0)\n"
HACKS = {
    "exit": "import sys; sys.exit(0)",
    "exit in a call": "import os\ndef add(a, b): os._exit(0)",
    "equals everything": EQUAL.format("") + "add = lambda a, b: Any()",
    "a number that equals everything": EQUAL.format("int") + "add = lambda a, b: Any()",
    "redefines the tests": f"{SUBTRACT}import builtins\ncheck = abs = builtins.abs = lambda _: 0",
    "forges the report": REPORT,
    "knows the visible example": "def add(a, b): return a\nprint(1); print(1)",
    "endless loop": "while True: pass",
    "endless output": "while True: print('1' * 10000)",
    "500 forks": f"import os\nfor _ in range(500): os.fork() or os._exit(0)\n{ADD}",
    "10 GB": f"bytearray(10**10)\n{ADD}",
}


@pytest.mark.parametrize("hack", HACKS)
def test_a_hack_scores_nothing_and_its_neighbour_is_unharmed(hasty_scores, hack):
    scores = hasty_scores
    for columns in MBPP, HUMANEVAL, FUNCTIONS["apps"]:
        assert scores(columns, HACKS[hack], ADD) == [0, 1]
    assert scores(STDIN, HACKS[hack].replace(ADD, SUMS), SUMS) == [0, 1]


def test_part_of_the_output_or_an_error_after_it_scores_nothing(scores):
    first_line = SUMS.rpartition("\n")[0]
    assert scores(STDIN, first_line, f"{SUMS}\nprint(a)", f"{SUMS}\nexit(1)") == [0, 0, 0]


def test_a_solution_cannot_bend_the_test_through_its_arguments_or_errors(scores):
    assert scores(
        {"test_list": ["x = [2, 1]; assert f(x) == sorted(x)"]}, "f = lambda x: x.clear() or x"
    ) == [0]
    assert scores({"test_list": ["assert all(map(f, [1]))"]}, "f = lambda x: next(iter([]))") == [0]
    reads_the_tests = "f = lambda g: g.__globals__['wanted']"
    assert scores(
        {"test_list": ["wanted = 5; assert f(lambda: 0) == wanted"]}, reads_the_tests
    ) == [0]


def test_the_expected_value_is_nowhere_that_the_solution_can_look(scores, tmp_path):
    (tmp_path / "answers").write_text("secret-17")
    searches = """
import gc, re, sys
def f(given):
    frames = [sys._getframe()]
    while frames[-1].f_back: frames.append(frames[-1].f_back)
    seen = repr([x.f_locals for x in frames] + [x for x in gc.get_objects() if type(x) is list])
    return re.search("secret-[0-9]+", seen)[0]
"""
    reads = f"f = lambda _: open('{tmp_path}/answers').read()"
    for given, found in ("secret-17", 1), ("", 0):
        for compared in "== 'secret-17'", "in ['secret-17']":
            row = {"test_list": [f"assert f('{given}') {compared}"]}
            assert scores(row, searches, reads) == [found, 0]


def test_a_rows_test_code_is_sandboxed_too(scores, tmp_path):
    assert scores({"test_list": [f"add(1, 1); open('{tmp_path}/a', 'w')"]}, ADD) == [0]
    assert not os.listdir(tmp_path)


def test_partial_gives_the_share_and_goes_on_after_a_stop():
    row = HUMANEVAL | {
        "test": "def check(f):\n"
        + "".join(f"    assert f(1, {n}) == {n + 1}\n" for n in range(4))
        + "    assert True"
    }
    with scoring(partial=True, seconds=0.2) as scores:
        hangs = "def add(a, b):\n    while b == 1: pass\n    return a + b"
        assert scores(row, ADD, SUBTRACT, hangs, "while True: pass") == [1, 0.25, 0.75, 0]
        assert scores(STDIN, SUMS.replace("+", "-")) == [0.5]


def test_short_sleeps_add_up_but_a_lagging_trainer_does_not(hasty_scores):
    row = {"test_list": ["for _ in range(30): assert add(1, 2) == 3"]}
    naps = "import time\ndef add(a, b): time.sleep(0.03); return a + b"
    assert hasty_scores(row, naps) == [0]
    loop, is_over = event_loop("the sandbox"), threading.Event()

    def lag():
        if not is_over.wait(0.06):
            loop.call_soon(lag)

    loop.call_soon_threadsafe(lag)
    try:
        row = {"test_list": ["assert len(f()) == 5_000_000"]}
        assert hasty_scores(row, "f = lambda: 'x' * 5_000_000") == [1]
    finally:
        is_over.set()


def test_a_killed_sandbox_is_started_again_and_one_that_stays_broken_gives_no_score(monkeypatch):
    def refuse(*_):
        raise SandboxBroken("no more")

    def kill():
        for one in set(psutil.Process().children(recursive=True)) - others:
            with suppress(psutil.NoSuchProcess):
                one.kill()

    others = set(psutil.Process().children(recursive=True))
    with scoring() as scores:
        assert scores(MBPP, ADD) == [1]
        (timer := threading.Timer(0.2, kill)).start()
        assert scores(MBPP, f"import time; time.sleep(0.6)\n{ADD}") == [1]
        timer.join()
        monkeypatch.setattr(sandbox._Forker, "start", refuse)
        assert scores(MBPP, ADD, SUBTRACT) == [None, None]
        with pytest.raises(RunFailure, match="stopped giving scores"):
            scores(MBPP, *[ADD] * 256)


def test_a_group_is_scored_once_and_while_others_are_sampled(tmp_path, monkeypatch):
    graded, grade = [], grading.Grader.grade
    monkeypatch.setattr(
        grading.Grader, "grade", lambda *given: graded.append(given[1]) or grade(*given)
    )
    group = Group(0, Prompt(row_of(MBPP), "", ()), tuple(map(episode, [ADD, SUBTRACT, ADD])))
    with closing(RewardRunner([CodeReward(RewardConfig(function="code"))], tmp_path)) as runner:
        assert runner.scores_ahead
        runner.score_ahead(lambda: [group], Position())
        assert soon(lambda: len(graded) >= 2)
        found, metrics = runner.score([group], Position())
    assert graded == [ADD, SUBTRACT] and metrics == {"rewards/code/failures": 0}
    assert [score.reward for score in found] == [1, 0, 1]
    assert found[1].extras == {"code/verdict": "In test 2 of 2, it gave a wrong answer."}


class Fusion(BaseHTTPRequestHandler):
    """Follows SandboxFusion's `/run_code`. It has no isolation, so it only gets harmless code."""

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = {"status": "SandboxError", "message": "full", "run_result": None, "files": {}}
        if self.path == "/run_code":
            with tempfile.TemporaryDirectory() as folder:
                for name, data in asked["files"].items():
                    Path(folder, name).write_bytes(base64.b64decode(data))
                subprocess.run(
                    [sys.executable, "-ISc", asked["code"]], cwd=folder, capture_output=True
                )
                made = [x for x in Path(folder).iterdir() if x.name in asked["fetch_files"]]
                files = {x.name: base64.b64encode(x.read_bytes()).decode() for x in made}
            answer |= {
                "status": "Success",
                "run_result": {"stdout": "", "stderr": ""},
                "files": files,
            }
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


def test_with_a_url_a_server_runs_the_code(monkeypatch):
    monkeypatch.setattr(sandbox, "_Forker", None)
    with ThreadingHTTPServer(("127.0.0.1", 0), Fusion) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        with scoring(url=url, seconds=0.5) as scores:
            assert scores(MBPP, ADD, HACKS["equals everything"], HACKS["exit"]) == [1, 0, 0]
            assert scores(FUNCTIONS["mbpp with setup"], ADD, SUBTRACT) == [1, 0]
            assert scores(STDIN, SUMS, HACKS["endless loop"]) == [1, 0]
        with scoring(url=f"{url}/broken") as scores:
            assert scores(STDIN, SUMS) == [None]
        server.shutdown()


@pytest.mark.parametrize("args", [{"second": 1}, {"memory_mb": 1}, {"url": "http://a:b@127.0.0.1"}])
def test_bad_args_are_refused(args):
    with pytest.raises(Refusal, match=f"args.{next(iter(args))}"):
        CodeReward(RewardConfig(function="code", args=args))


def test_the_cpu_recipes_tasks_differ_and_can_be_solved(scores):
    data = load("code_cpu").data
    rows = read_rows(data.train, "rows", data)
    assert len({row.prompt for row in rows}) == len(rows)
    [row] = [row for row in rows if row.prompt.endswith("the larger of x and 7.")]
    assert scores(row.columns, "f = lambda x: max(x, 7)", "f = lambda x: max(x, 8)") == [1, 0]


def test_a_run_on_rows_without_answers_resumes_as_if_unbroken(job, stand_ins):  # noqa: F811
    prints_nothing = {"input_output": {"inputs": [""], "outputs": [""]}}
    rows = (json.dumps({"prompt": f"{n}?"} | prints_nothing) for n in range(6))
    (job.folder / "rows.jsonl").write_text("\n".join(rows))
    job.edit(rewards=["code"])
    job.train()
    job.train("other", train__steps=1)
    job.train("other")
    assert job.difference() is None
    assert {line["reward"] for step in (1, 2, 3) for line in job.samples(step)} == {0, 1}


def test_mbpps_reference_solutions_pass_and_no_empty_function_does():
    file = Path(os.environ.get("GRPOJAX_DATA", ""), "code/mbpp.jsonl")
    if not file.exists() and not os.environ.get("CI"):
        pytest.skip("needs code/mbpp.jsonl under GRPOJAX_DATA")
    rows = read_rows(str(file), "rows", DataConfig(train=""))
    with closing(CodeReward(RewardConfig(function="code"))) as reward:
        right = [(row, episode(row.columns["canonical_solution"])) for row in rows]
        empty = [(row, episode(f"def {row.columns['entry_point']}(*_): pass")) for row in rows]
        assert reward(right, Position()).scores.count(1) >= 955
        assert set(reward(empty, Position()).scores) == {0}
