"""A user's folder, with data and a config, for tests to run real rounds in."""

import json
import os
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import tomli_w

from promotion.config import load_config
from promotion.data.dataset import load_dataset
from promotion.data.sources import find_sources
from promotion.registry.journal import Journal
from promotion.registry.runs import MANIFEST, Runs
from promotion.registry.store import Store
from promotion.registry.versions import Versions
from promotion.rounds.machine import Machine
from promotion.rounds.runner import Runner

CITIES = ["Zürich", "東京", "São Paulo", "Oslo"]
COMMAND = Path(sys.executable).with_name("promotion")


def signal(frame):
    """The true log odds of `customers`."""
    city = frame["city"].map(dict(zip(CITIES, [1.5, -1.5, 0.7, -0.7], strict=True)))
    return (
        1.5 * frame["spend"].fillna(1.0) + 0.2 * (frame["visits"] - 3) + city.fillna(0)
    ).to_numpy(float)


def customers(rows, seed, task="binary"):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "spend": np.where(rng.random(rows) < 0.05, np.nan, rng.normal(size=rows).round(5)),
            "visits": rng.poisson(3, rows),
            "city": rng.choice([*CITIES, None], rows, p=[0.24] * 4 + [0.04]),
        }
    )
    noisy = signal(frame) + rng.logistic(size=rows)
    if task == "binary":
        return frame.assign(y=np.where(noisy > 0, "yes", "no"))
    if task == "multiclass":
        return frame.assign(y=np.array(["low", "mid", "high"])[np.digitize(noisy, [-1, 1])])
    if task == "ranking":
        return frame.assign(y=np.digitize(noisy, [1, 3]), query=seed * rows + np.arange(rows) // 8)
    return frame.assign(y=noisy.round(4))


@dataclass
class Project:
    folder: Path
    command: Path = COMMAND

    @property
    def path(self):
        return self.folder / "promotion.toml"

    @property
    def config(self):
        return load_config(self.path)

    @property
    def store(self):
        return Store.of(self.config)

    @property
    def client(self):
        return self.store.client

    @property
    def aliases(self):
        return Versions(self.store).aliases()

    @property
    def state(self):
        return Journal(self.store).read()

    @property
    def dataset(self):
        return load_dataset(self.config, find_sources(self.config))

    def write(self, name, frame):
        frame.to_csv(self.folder / name, index=False)

    def configure(self, task="binary", data=(), search=(), online=(), schedule=(), **top):
        """Write the config. A value of None removes its key."""
        sections = {
            "data": {
                "train": "history.csv",
                "group": "query" if task == "ranking" else None,
                **dict(data),
            },
            "search": {"trials": 4, "candidates": 2, "workers": 2, **dict(search)},
            "online": {"traffic": "recent.csv", **dict(online)},
            "schedule": dict(schedule),
        }
        sections["search"].setdefault("space", {"num_boost_round": 30})
        given = _present({"name": "churn", "task": task, "label": "y", **top})
        self.path.write_text(tomli_w.dumps(given | {k: _present(v) for k, v in sections.items()}))
        return self

    def setup(self, task="binary", rows=2000, **config):
        self.write("history.csv", customers(rows, 0, task))
        self.write("recent.csv", customers(rows, 1, task))
        return self.configure(task, **config)

    def promote(self, again=False, now=None, progress=None):
        """A whole round through the machine that ships, with plain threads in place of Prefect."""
        clock = (lambda: now) if now else time.time
        return Machine(self.config, clock=clock, runner=Runner(progress)).promote(again)

    def register(self, predict, alias="production", signature=None, name=None):
        """Register a function of a data frame as someone else's pyfunc model."""
        import cloudpickle
        import mlflow.pyfunc

        cloudpickle.register_pickle_by_value(sys.modules[__name__])

        class Theirs(mlflow.pyfunc.PythonModel):
            def predict(self, context, model_input, params=None):
                return predict(model_input)

        folder = self.folder / f"model-{uuid.uuid4().hex}"
        mlflow.pyfunc.save_model(
            folder, python_model=Theirs(), pip_requirements=[], signature=signature
        )
        return self.register_folder(folder, alias, name)

    def register_folder(self, folder, alias="production", name=None):
        """As a version of this model, or of the one with another `name`."""
        name = name or self.config.name
        self.store.create()
        Versions(replace(self.store, name=name)).create_model({})
        run = self.client.create_run(self.store.experiment_id).info
        self.client.log_artifacts(run.run_id, str(folder), "model")
        source = f"{run.artifact_uri}/model"
        version = str(self.client.create_model_version(name, source, run.run_id).version)
        if alias:
            self.client.set_registered_model_alias(name, alias, version)
        return version

    def versions(self):
        found = self.client.search_model_versions(f"name = '{self.config.name}'")
        return {str(version.version): version for version in found}

    def in_stage(self, stage):
        return {number for number, v in self.versions().items() if v.current_stage == stage}

    def trials(self):
        return self.client.search_runs([self.store.experiment_id], "tags.`promotion.trial` != ''")

    def manifest(self):
        """What the latest round read."""
        return json.loads(Runs(self.store).read(self.state.latest.opened.run_id, MANIFEST))["parts"]

    def report(self, round=None):
        """The HTML of a round's report; by default, the latest round's."""
        run_id = (round or self.state.latest).opened.run_id
        return Runs(self.store).read(run_id, "report.html").decode()

    @property
    def dashboard(self):
        return self.client.get_registered_model(self.config.name).description

    def snapshot(self):
        """Every row of the local store."""
        import sqlite3
        from contextlib import closing

        with closing(sqlite3.connect(self.folder / ".promotion" / "mlflow.db")) as database:
            return list(database.iterdump())

    def start(self, *arguments, **environment):
        return subprocess.Popen(
            [self.command, *arguments, "--config", self.path],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            cwd=self.folder,
            env=os.environ | environment,
        )

    def run(self, *arguments, **environment):
        """Run a command with --json, and return its exit status and its object."""
        return finish(self.start(*arguments, "--json", **environment))


def finish(process):
    out, errors = process.communicate(timeout=240)
    assert "Traceback" not in errors, errors
    return process.returncode, json.loads(out)


def truth(frame):
    """The best possible binary model."""
    return 1 / (1 + np.exp(-signal(frame)))


def weak(frame):
    """A binary model that knows only one of the three features."""
    return 1 / (1 + np.exp(-0.1 * (frame["visits"].to_numpy(float) - 3)))


def _present(section):
    return {key: value for key, value in section.items() if value is not None}
