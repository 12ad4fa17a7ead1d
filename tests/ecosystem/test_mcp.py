"""Real MCP servers, as commands and on loopback."""

import shutil
import sys
from pathlib import Path

import psutil
import pytest

from grpojax import Refusal
from grpojax.config.environment import EnvironmentConfig
from grpojax.environments.catalog import Catalog
from tests.agents import call
from tests.ecosystem.playing import free_port, play, serving, told

SERVER = Path(__file__).with_name("mcp_server.py")
GAME = '''
class Game:
    def reset(self, **row):
        self.marks = 0
    def mark(self) -> int:
        """Mark."""
        self.marks += 1
        return self.marks
    def get_state(self):
        return self.marks
    def set_state(self, state):
        self.marks = state
    def get_reward(self):
        return self.marks
'''


@pytest.fixture(scope="module")
def url():
    with serving(sys.executable, SERVER) as address:
        yield f"{address}/mcp"


def test_a_command_serves_one_episode_beside_python_and_a_factory(job, monkeypatch, capfd):
    shutil.copy(SERVER, job.folder)
    (job.folder / "game.py").write_text(GAME)
    keys = {"mcp": [[sys.executable, SERVER.name]], "tools": ["python"], "factory": "game.py:Game"}
    job.edit(environment=keys)
    together = call("count-up", by=3) + call("python", code="6 * 7") + call("mark")
    counts = [call("count-up", by=2), together, call("pid"), "ok"]
    one, other, lost = play(
        monkeypatch, job, counts, counts, [call("crash")], rollout__group_size=3
    )
    assert told(one)[:4] == told(other)[:4] == ["2", "5", "42", "1"]
    assert one["rewards"]["Game"] == 1
    pids = {int(told(sample)[4]) for sample in (one, other)}
    assert len(pids) == 2 and not any(map(psutil.pid_exists, pids))
    assert (lost["finish_reason"], lost["reward"], told(lost)) == ("failed", None, [])
    shown = "".join(capfd.readouterr()).splitlines()
    assert "The counter is up." not in shown
    hashes = job.run().manifest()["starts"][0]["hashes"]
    assert set(hashes["tools"]) == {"python", "count-up", "picture", "pid", "hang", "crash", "mark"}
    assert str(job.folder / SERVER.name) in hashes["code"]


def test_a_url_gives_errors_and_images_as_text(job, monkeypatch, url):
    job.edit(environment={"mcp": [url], "timeout_seconds": 3})
    script = [call("count-up", by="many"), call("picture"), "ok"]
    one, other = play(monkeypatch, job, script, [call("hang"), call("count-up", by=4), "ok"])
    wrong, picture = told(one)
    assert wrong.startswith("{'error':") and "valid integer" in wrong
    assert picture == "Here:\n[image not shown]"
    assert "timed out" in told(other)[0] and told(other)[1] == "4"
    assert "Add to the counter." in one["prompt"]


def test_clashing_names_are_refused(url):
    with pytest.raises(Refusal, match="two tools are named 'count-up'"):
        Catalog(EnvironmentConfig(mcp=[url, url]))


@pytest.mark.parametrize(
    ("server", "reason"),
    [
        (["no-such-program"], "No such file"),
        ([sys.executable, "-c", "raise SystemExit('No key' + '!')"], "stderr ends with 'No key!'"),
        ([sys.executable, "-c", "input(); input(); input()"], "No answer came within 1 s"),
        ("http://127.0.0.1:{}/mcp", "connection attempts failed"),
    ],
)
def test_a_server_that_does_not_answer_is_refused_with_the_reason(server, reason):
    server = server.format(free_port()) if isinstance(server, str) else server
    with pytest.raises(Refusal, match=f"environment.mcp: .*{reason}"):
        Catalog(EnvironmentConfig(mcp=[server], timeout_seconds=1 if "1 s" in reason else 60))


@pytest.mark.parametrize(("key", "library"), [("mcp", "mcp"), ("openenv", "websockets")])
def test_a_missing_library_is_refused_by_its_extra(monkeypatch, key, library):
    monkeypatch.setitem(sys.modules, library, None)
    address = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(Refusal, match="the `agents` extra"):
        Catalog(EnvironmentConfig(**{key: [address] if key == "mcp" else address}))
