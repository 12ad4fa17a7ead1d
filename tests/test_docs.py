"""The manual's `bash` and `python` blocks run, in order, on a small model.

A block whose first line names a file becomes that file. A config is laid over the small job's,
and on the pages that are `SIZED` it keeps that job's model and sizes.
"""

import re
import runpy
import shlex
import subprocess
import tomllib

import pytest

import grpojax
from grpojax.cli.main import main, parser
from grpojax.config import yaml_text
from grpojax.config.loading import load, schema_keys
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", ROOT / "BUILD_NOTES.md", *sorted(ROOT.glob("docs/*.md"))]
SLOW = "agents", "examples", "own_agents", "own_loop", "preferences", "teachers", "tutorial"
SIZED = "own_loop", "tutorial"


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.stem in SLOW))
        for page in PAGES
        if blocks(page)
    ],
)
def test_the_examples_run(page, job, monkeypatch):
    monkeypatch.chdir(job.folder)
    job.file.write_text(job.file.read_text().replace("run:\n  dir: run\n", ""))
    for language, code in blocks(page):
        name = re.match(r"\{?# (\w+\.(?:py|yaml|jinja))\b", code)
        if language == "yaml" and name:
            config = yaml_text.parse(job.file.read_text(), "job")
            for key, value in yaml_text.parse(code, page.name).items():
                if page.stem not in SIZED or key not in ("model", "rollout", "train"):
                    config[key] = config.get(key, {}) | value if isinstance(value, dict) else value
            (job.folder / name[1]).write_text(yaml_text.write(config))
        elif language == "yaml":
            load(job.file, yaml_text.parse(code, page.name))
        elif name:
            (job.folder / name[1]).write_text(code)
        elif language == "python":
            exec(code, {})
        for line in code.splitlines() if language == "bash" else []:
            program, *words = shlex.split(line, comments=True)
            if program == "grpojax":
                assert main(words) == 0, line
            elif program == "make":
                subprocess.run(["make", "--dry-run", *words], cwd=ROOT, check=True)
            else:
                subprocess.run(line, shell=True, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_config_keys_exist(page):
    text, keys = page.read_text(), {key for key, _ in schema_keys()}
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    if "verl" not in page.name:
        sections = "|".join({key.partition(".")[0] for key in keys})
        named = set(re.findall(rf"`((?:{sections})\.[a-z_.]*[a-z_])", text))
        assert {key for key in named if not key.endswith((".jsonl", ".py"))} <= keys


def test_the_configuration_page_is_made_from_the_schema():
    for path, made in runpy.run_path(ROOT / "scripts/configuration_page.py")["pages"]().items():
        assert made == path.read_text(), "run `make docs`"


def test_the_readme_and_the_site_list_every_page_in_one_order():
    table = (ROOT / "README.md").read_text().partition("## Manual")[2]
    in_readme = re.findall(r"\]\((\S+\.md)\)", table)
    site = tomllib.loads((ROOT / "zensical.toml").read_text())["project"]
    assert re.findall(r"[\w/]+\.md", str(site["nav"])) == ["README.md", *in_readme]
    assert {page for page in PAGES if page.name != "README.md"} <= {ROOT / x for x in in_readme}


def test_the_reference_has_every_command_and_every_public_name():
    commands = re.findall(r"(?m)^    (\w+)", parser().format_help())
    listed = re.findall(r"(?m)^\| `grpojax (\w+)", (ROOT / "docs/commands.md").read_text())
    assert sorted(listed) == sorted(commands)
    names = re.findall(r"(?m)^::: grpojax\.(\w+)", (ROOT / "docs/python.md").read_text())
    assert sorted(names) == sorted([*grpojax.__all__, "advantages"])
