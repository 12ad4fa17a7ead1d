"""The built-in `python` tool, in the real sandbox."""

import psutil

from grpojax.environments.adapters import python_tool
from tests.agents import call
from tests.ecosystem.playing import play, told

ANEW = "Python starts anew, without its variables and files."


def cells(*codes):
    return [*(call("python", code=code) for code in codes), "ok"]


def test_state_lasts_for_an_episode_and_no_other_sees_it(job, monkeypatch):
    first = cells(
        "x = 20\nopen('note', 'w').write('hi');",
        "import sys\nprint(1)\nprint(2, file=sys.stderr)\nprint(3)\nx + 1, open('note').read()",
        "import dataclasses, pickle\n@dataclasses.dataclass\nclass A: n: int",
        "pickle.loads(pickle.dumps(A(x)))",
        "open('own.py', 'w').write('n = 4')\nimport own\nown.n",
    )
    second = cells("import os\nos.listdir()", "'x' in dir()")
    one, other = play(monkeypatch, job, first, second, environment__tools=["python"])
    assert told(one)[1:] == ["1\n2\n3\n(21, 'hi')", "(no output)", "A(n=20)", "4"]
    assert told(other) == ["[]", "False"]


def test_a_traceback_shows_the_models_code_and_none_of_ours(job, monkeypatch):
    script = cells(
        "def f():\n    raise KeyError(1)", "y = 1\nf()", "1 +", "import sys; sys.exit(2)", "y"
    )
    wrong = [call("python", source="1"), "ok"]
    one, other = play(monkeypatch, job, script, wrong, environment__tools=["python"])
    _, raised, unread, exited, kept = told(one)
    assert raised.splitlines() == [
        "Traceback (most recent call last):",
        '  File "<call 2>", line 2, in <module>',
        "    f()",
        '  File "<call 1>", line 2, in f',
        "    raise KeyError(1)",
        "KeyError: 1",
    ]
    assert unread.startswith('  File "<call 3>", line 1') and "SyntaxError" in unread
    assert exited.endswith("SystemExit: 2") and kept == "1"
    assert "takes one argument, `code`" in told(other)[0]


def test_after_a_timeout_or_a_crash_the_model_is_told_and_goes_on(job, monkeypatch):
    loops = cells("x = 1\nprint('so far')\nwhile True: pass", "'x' in dir()")
    crashes = cells("import os; os._exit(0)", "x = bytes(10**10)", "1 + 1")
    keys = {"environment__tools": ["python"], "environment__timeout_seconds": 0.5}
    one, other = play(monkeypatch, job, loops, crashes, **keys)
    assert told(one) == [f"so far\nThe code ran out of time. {ANEW}", "False"]
    ended, too_large, after = told(other)
    assert ended == f"The code ended its process. {ANEW}"
    assert too_large.endswith("MemoryError") and after == "2"


def test_output_keeps_its_two_ends(job, monkeypatch):
    monkeypatch.setattr(python_tool, "_MOST_CHARACTERS", 20)
    scripts = cells("print('a' + '.' * 10**6 + 'z')"), cells("while True: print('.' * 10**5)", "2")
    one, other = play(monkeypatch, job, *scripts, environment__tools=["python"])
    assert told(one) == ["a.........\n[…]\n.........z"]
    assert told(other)[0].endswith(ANEW) and told(other)[1] == "2"


def test_a_sandbox_that_is_killed_fails_the_episode_and_the_next_gets_another(job, monkeypatch):
    (job.folder / "tools.py").write_text(
        'import contextlib, psutil\ndef sabotage() -> str:\n    """Kill."""\n'
        f"    for one in set(psutil.Process().children(True)):\n"
        f"        if one.pid not in {[p.pid for p in psutil.Process().children(True)]}:\n"
        "            with contextlib.suppress(psutil.Error):  # It may have died with another.\n"
        "                if 'forker.py' in ' '.join(one.cmdline()): one.kill()\n"
        "    return 'done'"
    )
    scripts = [call("python", code="1"), call("sabotage"), *cells("2")], cells("3")
    job.edit(environment={"tools": ["python", "tools.py:sabotage"], "max_episodes": 1})
    one, other = play(monkeypatch, job, *scripts)
    assert (one["finish_reason"], one["reward"], told(one)) == ("failed", None, ["1", "done"])
    assert told(other) == ["3"]
