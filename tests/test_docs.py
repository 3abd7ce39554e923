"""Every code block of the manual runs: configs load, Python executes, and commands exit 0.

The blocks of a page run in order, in a folder that has what the manual's examples speak of.
"""

import json
import os
import re
import shlex
import sqlite3
import subprocess
import tomllib
from contextlib import closing
from pathlib import Path
from subprocess import PIPE, STDOUT

import pandas as pd
import pytest
from markdown_it import MarkdownIt

from harness.project import COMMAND, Project, truth, weak
from harness.servers import free_port, running
from promotion.config import validated
from tests.rolling import month

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BASE = {"name": "churn", "task": "binary", "label": "churned", "data": {"train": "history.csv"}}
CHURN = """name = "churn"
task = "binary"
label = "churned"
data = { train = "history.csv", time = "booked_at" }
search = { trials = 4, candidates = 2 }
online.traffic = "recent.csv"
"""
# These take minutes, or need containers. Other tests run them; here they must only be known.
TARGETS = re.compile(r"make (test|bench|reproduce|demo-\w+|up|down|promote$)")


def blocks(page, language):
    fences = (token for token in MarkdownIt().parse(page.read_text()) if token.type == "fence")
    return [fence.content for fence in fences if language in (fence.info, None)]


def having(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=[page.stem for page in pages])


def rows(number):
    return month(number).rename(columns={"y": "churned", "day": "booked_at"})


def furnish(folder):
    (folder / "landing").mkdir()
    for number in range(3):
        rows(number).to_csv(folder / "landing" / f"{number}.csv", index=False)
    rows(0).to_csv(folder / "history.csv", index=False)
    rows(1).to_csv(folder / "recent.csv", index=False)
    rows(2).to_parquet(folder / "customers.parquet")
    (folder / "promotion.toml").write_text(CHURN)


@pytest.mark.parametrize("page", PAGES, ids=[page.stem for page in PAGES])
def test_every_block_is_of_a_kind_that_is_run_and_every_link_leads_somewhere(page):
    known = [b for kind in ("toml", "python", "sh", "json", "text") for b in blocks(page, kind)]
    assert sorted(known) == sorted(blocks(page, None))
    for block in blocks(page, "json"):
        assert json.loads(block)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
        assert not anchor or anchor in slugs, f"{path}#{anchor}"


@having("toml")
def test_configs_load(page):
    for block in blocks(page, "toml"):
        given = tomllib.loads(block)
        if "name" not in given:  # a part of a config
            base = BASE | {"online": {} if "holdout" in block else {"traffic": "recent.csv"}}
            given = base | {
                k: base[k] | v if k in ("data", "online") else v for k, v in given.items()
            }
        assert validated(given, page.name).name


@having("python")
@pytest.mark.slow
def test_python_runs(page, project, prefect_api, monkeypatch):
    import mlflow

    furnish(project.folder)
    (project.folder / "churn.toml").write_text(CHURN)
    if re.search("churn", "".join(blocks(page, "python"))):
        assert project.promote().outcome == "promoted"
    monkeypatch.chdir(project.folder)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "")  # which `set_tracking_uri` would leave changed
    names = {"frame": pd.read_csv("recent.csv").drop(columns="churned")[:5]}
    try:
        for block in blocks(page, "python"):
            exec(compile(block, str(page), "exec"), names)
    finally:
        mlflow.set_tracking_uri(None)


@pytest.mark.stack
@having("sh")
def test_commands_run(page, tmp_path, prefect_api):
    furnish(tmp_path)
    for name in "Makefile", "pyproject.toml", "constraints.txt", ".venv", "infra":
        (tmp_path / name).symlink_to(ROOT / name)
    script = "".join(blocks(page, "sh"))
    if " init " not in script:
        prepare(page, script, Project(tmp_path))
    ours = {
        "PATH": f"{COMMAND.parent}:{ROOT}/.tools/bin:{os.environ['PATH']}",
        "WAREHOUSE_URL": f"sqlite:///{tmp_path}/warehouse.db",
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/.promotion/mlflow.db",
        "PREFECT_API_URL": prefect_api,
        "MAKEFLAGS": "",  # these two come from the make that runs the tests
        "ARGS": "",
    }
    environment = os.environ | ours
    for line in script.replace("$PWD", str(tmp_path)).splitlines():
        words = shlex.split(line, comments=True)
        if words[0] == "export":  # but the servers are those of this test
            environment |= dict(word.split("=", 1) for word in words[1:]) | ours
        elif words[0] != ".":
            run(words, cwd=tmp_path, env=environment)


def prepare(page, script, project):
    """What a page takes for granted: a config, models, and a promotion or a winner that waits."""
    own = [block for block in blocks(page, "toml") if block.startswith('name = "churn"')]
    config = CHURN + "online.approval = true\n" * ("promotion approve" in script)
    (project.folder / "churn.toml").write_text(own[0] if own else config)
    project.path.write_text(config)
    project.register(weak)
    project.promote()
    project.register(truth, alias="best", name="lab")
    while "models:/churn/12" in script and "12" not in project.versions():
        project.register(truth, alias=None)
    with closing(sqlite3.connect(project.folder / "warehouse.db")) as warehouse:
        rows(2).to_sql("recent_bookings", warehouse, index=False)


def run(words, **where):
    line, port = " ".join(words), free_port()
    if TARGETS.match(line):
        words = ["make", "--dry-run", *words[1:]]
    elif words[0] == "make":  # which must not install this folder into the tests' environment
        words = ["make", "--old-file=.venv/.ready", *words[1:]]
    elif line.startswith("docker compose"):
        words = ["docker-compose", *words[2:4], "config", "--quiet"]
    elif server := re.search("promotion (ui|serve)|prefect server", line):
        health = f"http://127.0.0.1:{port}/{'health' if server[1] else 'api/health'}"
        with running([*words, f"--port={port}"], health, stderr=subprocess.DEVNULL, **where):
            return
    elif "--serve" in words:
        where["env"] = where["env"] | {"PYTHONUNBUFFERED": "1"}
        with subprocess.Popen(words, stdout=PIPE, stderr=STDOUT, text=True, **where) as process:
            served = any("being served" in line for line in process.stdout)
            process.kill()
        assert served
        return
    done = subprocess.run(words, capture_output=True, text=True, **where)
    assert done.returncode == 0, f"{line}: {done.stderr[-1500:]}"
