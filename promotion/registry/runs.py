"""MLflow runs: one for each round, and under it one for each trial."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, Run

from promotion.lifecycle.records import Opened
from promotion.registry.retries import persist
from promotion.registry.store import Store, all_pages, if_exists
from promotion.search.space import Trial

if TYPE_CHECKING:
    from promotion.data.parts import Listing
    from promotion.models.training import Fit

MODEL_FILE, MANIFEST = "booster.ubj", "manifest.json"
# The tag that holds a run's description.
NOTE = "mlflow.note.content"


@dataclass(frozen=True)
class Runs:
    """The runs in the store's experiment, and their files."""

    store: Store

    def open_round(self, opened: Opened) -> str:
        """The round's run, which a process that crashed may have created already."""
        tags = {"promotion.round": opened.round}
        tags |= {"mlflow.source.git.commit": opened.commit} if opened.commit else {}
        runs, client = self._tagged("promotion.round", opened.round), self.store.client
        run = runs[0] if runs else self.store.create_run(f"round {opened.round}", tags)
        params = flatten(opened.settings).items()
        new = [Param(key, value[:5000]) for key, value in params if key not in run.data.params]
        client.log_batch(run.info.run_id, params=new, synchronous=True)
        datasets = [
            DatasetInput(
                Dataset(name[-400:], opened.digests[role][:32], "local", json.dumps({"uri": name})),
                [InputTag("mlflow.data.context", role)],
            )
            for role, name in opened.sources.items()
        ]
        persist(lambda: client.log_inputs(run.info.run_id, datasets))
        return str(run.info.run_id)

    def write_manifest(self, run_id: str, listings: Mapping[str, Sequence[Listing]]) -> None:
        """Store what each of a round's sources was made of, by role."""
        parts = [{"role": role, **asdict(each)} for role in listings for each in listings[role]]
        self.write(run_id, MANIFEST, json.dumps({"format": 1, "parts": parts}, indent=1).encode())

    def trials(self, search: str, tidy: bool = False) -> dict[int, Trial]:
        """The finished trials of a search, by number. `tidy` deletes any that a crash cut short."""
        trials = {}
        for run in self._tagged("promotion.search", search):
            tags, run_id = run.data.tags, run.info.run_id
            if run.info.status != "RUNNING":
                number = int(tags["promotion.trial"])
                point = tuple(json.loads(tags["promotion.point"]))
                measures = {key.replace("_at_", "@"): v for key, v in run.data.metrics.items()}
                offline = run.data.metrics.get("offline", float("nan"))
                error = tags.get("promotion.error")
                trials[number] = Trial(
                    number, point, run.data.params, offline, measures, error, run_id
                )
            elif tidy:
                self.store.client.delete_run(run_id)
        return trials

    def log_trial(self, parent: str, search: str, trial: Trial, fit: Fit) -> Trial:
        """Log a trial under the round's run, and return it with its results."""
        client = self.store.client
        tags = {
            "mlflow.parentRunId": parent,
            "promotion.search": search,
            "promotion.trial": str(trial.number),
            "promotion.point": json.dumps(trial.point),
        } | ({"promotion.error": fit.error} if fit.error else {})
        run_id = self.store.create_run(f"trial {trial.number}", tags, fit.started).info.run_id
        measured = {"seconds": fit.seconds}
        if not fit.error:
            measured |= {"offline": fit.offline, **fit.measures}
            self.write(run_id, MODEL_FILE, fit.model)
        params = [Param(key, str(value)) for key, value in trial.parameters.items()]
        client.log_batch(run_id, _metrics(measured, fit), params, synchronous=True)
        client.set_terminated(run_id, "FAILED" if fit.error else "FINISHED", _ended(fit))
        return replace(
            trial, offline=fit.offline, measures=fit.measures, error=fit.error, run_id=run_id
        )

    def derived(self, parent: str, name: str, key: str) -> str:
        """The run of a model that is made from others, which a crash may have left already."""
        tags = {"mlflow.parentRunId": parent, "promotion.derived": key}
        runs = self._tagged("promotion.derived", key) or [self.store.create_run(name, tags)]
        self.store.client.set_terminated(run_id := str(runs[0].info.run_id))
        return run_id

    def log_refit(self, run_id: str, fit: Fit) -> None:
        measured = {f"refit/{k}": v for k, v in (fit.measures | {"seconds": fit.seconds}).items()}
        self.store.client.log_batch(run_id, _metrics(measured, fit), synchronous=True)

    def write(self, run_id: str, name: str, content: bytes) -> None:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, name)).write_bytes(content)
            self.store.client.log_artifact(run_id, str(path))

    def find(self, run_id: str) -> Run | None:
        """The run, or None once someone has deleted it and `mlflow gc` has removed it."""
        return if_exists(lambda: self.store.client.get_run(run_id))

    def has(self, run_id: str, name: str) -> bool:
        return name in self._files(run_id)

    def read_all(self, run_id: str, names: Sequence[str]) -> dict[str, bytes]:
        """Those of the files that are there."""
        return {name: self.read(run_id, name) for name in self._files(run_id) if name in names}

    def read(self, run_id: str, name: str) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            return Path(self.store.client.download_artifacts(run_id, name, folder)).read_bytes()

    def _files(self, run_id: str) -> list[str]:
        files = if_exists(lambda: self.store.client.list_artifacts(run_id))
        return [file.path for file in files or ()]

    def _tagged(self, key: str, value: str) -> list[Run]:
        experiments, query = [self.store.experiment_id], f"tags.`{key}` = '{value}'"
        search = self.store.client.search_runs
        return list(all_pages(lambda token: search(experiments, query, page_token=token)))


def _metrics(measured: Mapping[str, float], fit: Fit) -> list[Metric]:
    return [Metric(k.replace("@", "_at_"), value, _ended(fit), 0) for k, value in measured.items()]


def _ended(fit: Fit) -> int:
    return int((fit.started + fit.seconds) * 1000)


def flatten(settings: Mapping[str, object]) -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in settings.items():
        inner = value if isinstance(value, dict) else {"": value}
        flat |= {f"{key}.{name}".rstrip("."): str(item) for name, item in inner.items()}
    return flat
