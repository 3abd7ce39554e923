"""An append-only journal in MLflow, in which each entry has exactly one writer.

The registry has no compare-and-swap, but a run's param can be written only once. Entry n is
the param with key n, so whoever writes it has seen all the entries before it.
"""

import json
import threading
import uuid
from collections.abc import Collection

from mlflow.entities import Param, Run
from mlflow.exceptions import MlflowException

from promotion.errors import LeaseLostError, RegistryError
from promotion.lifecycle.records import ENTRY, FORMAT, AnyEntry, Leased, stored_fields
from promotion.lifecycle.state import State
from promotion.registry.store import Store
from promotion.registry.versions import Versions

JOURNAL_TAG = "promotion.journal"
# On the registered model, so that routers need not read the journal to learn that it has grown.
HEAD_TAG = "promotion.head"
# MLflow cuts a param off at 6,000 characters, with only a warning.
LONGEST = 5000


class Journal:
    """One model's journal, as this process has seen it.

    `state` is as of the last `read` or `append`, and `tags` and `keys` as of the last `read`.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self.state = State()
        self.length = 0
        self.run_id: str | None = None
        self.tags: dict[str, str] = {}
        self._experiment = ""
        self.keys: Collection[str] = ()
        self.writer = uuid.uuid4().hex
        self._anchor = f"promotion/{store.name}/journal"
        self._lock = threading.RLock()

    def create(self) -> None:
        """Make the journal's run if there is none. An experiment names it, as those are unique."""
        if self._locate() is None:
            self.store.create()
            client = self.store.client
            run_id = self.store.create_run("journal", {}).info.run_id
            client.set_terminated(run_id)
            anchor = self.store.claim_experiment(self._anchor, {JOURNAL_TAG: run_id})
            self.run_id = anchor.tags[JOURNAL_TAG]
            if self.run_id != run_id:
                client.delete_run(run_id)

    def read(self) -> State:
        with self._lock:
            if run_id := self._locate():
                run = self._run(run_id)
                params, self.tags = run.data.params, run.data.tags
                self.keys, self._experiment = params.keys(), run.info.experiment_id
                while text := params.get(_key(self.length)):
                    self._accept(_parse(text, params))
            return self.state

    def append(self, entry: AnyEntry) -> None:
        """Write the next entry, or raise LeaseLostError if it is someone else's to write."""
        with self._lock:
            if not isinstance(entry, Leased):
                self.require_lease()
                self.state.require_allowed(entry)
            entry = entry.but(writer=self.writer)
            key, text = _key(self.length), self._spill(entry.model_dump_json())
            try:
                self.store.client.log_param(str(self.run_id), key, text, synchronous=True)
            except MlflowException:
                # A lost race, a deleted run and a reply lost on the way all look alike.
                written = self._run(str(self.run_id)).data.params.get(key)
                if written is None:
                    raise
                if written != text:
                    self.read()
                    raise LeaseLostError("another process wrote to the journal first") from None
            self._accept(entry)

    @property
    def experiment_id(self) -> str:
        """That of the model's runs. Asking makes none, even after the old one was renamed."""
        found = self.store.find_experiment(self.store.experiment_name)
        return str(found.experiment_id) if found else self._experiment

    @property
    def held(self) -> bool:
        return self.state.holder is not None and self.state.holder.writer == self.writer

    def require_lease(self) -> None:
        if not self.held:
            raise LeaseLostError("another process took over the journal")

    def _accept(self, entry: AnyEntry) -> None:
        self.state.apply(entry)
        self.length += 1

    def _spill(self, text: str) -> str:
        """Write a long entry in parts, and return the short text that commits them."""
        if len(text) <= LONGEST:
            return text
        prefix = f"part.{uuid.uuid4().hex}"
        starts = range(0, len(text), LONGEST)
        parts = [Param(f"{prefix}.{start}", text[start : start + LONGEST]) for start in starts]
        self.store.client.log_batch(str(self.run_id), params=parts, synchronous=True)
        return json.dumps({"format": 1, "parts": [part.key for part in parts]})

    def _locate(self) -> str | None:
        if self.run_id is None:
            # The tag is written after the anchor, so it is read before it.
            marked = Versions(self.store).tags().get(JOURNAL_TAG)
            if anchor := self.store.find_experiment(self._anchor):
                self.run_id = anchor.tags[JOURNAL_TAG]
            elif marked:
                raise RegistryError(
                    f'the experiment "{self._anchor}" is gone, and with it the record of '
                    f"promotions; restore it, or delete the model's tag {JOURNAL_TAG} to start anew"
                )
        return self.run_id

    def _run(self, run_id: str) -> Run:
        run = self.store.client.get_run(run_id)
        if run.info.lifecycle_stage != "active":
            self.store.find_experiment(self.store.experiment_name)
            raise RegistryError(
                f'the journal of "{self.store.name}" was deleted; run '
                f"`mlflow runs restore --run-id {run_id}`"
            )
        return run


def _key(number: int) -> str:
    return f"entry.{number:08d}"


def _parse(text: str, params: dict[str, str]) -> AnyEntry:
    fields = stored_fields(text, "the journal", FORMAT)
    if "parts" in fields:
        return _parse("".join(params[key] for key in fields["parts"]), params)
    return ENTRY.validate_python(fields)
