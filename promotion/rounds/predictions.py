"""`promotion predictions`: what each model of a round predicted for each row of its traffic.

Rounds store no rows. Files are scored again, and live traffic is read from the event store.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from math import inf
from typing import Any

import numpy as np
import pyarrow as pa

from promotion.arrays import Floats
from promotion.config import Config
from promotion.data.writing import in_one_schema, writing
from promotion.errors import InputError
from promotion.events.reading import Reader
from promotion.events.source import sources_of
from promotion.events.store import EventStore
from promotion.lifecycle.state import Round
from promotion.registry.journal import Journal
from promotion.registry.store import Store
from promotion.rounds import identity
from promotion.rounds.inputs import load_inputs
from promotion.rounds.rolling import restore_window


def write_predictions(config: Config, id: str | None, out: str) -> tuple[str, int]:
    """Write those of that round, or of the latest. Returns its id, and the number of rows."""
    round, rows = Journal(Store.of(config)).read().tested(id), 0
    tables = (_logged if round.routed else _scored)(config.frozen(round.opened.settings), round)
    with writing(out) as write:
        for cells in in_one_schema(tables):
            write(cells)
            rows += len(cells)
        if not rows:
            raise InputError(f"the event store has no finished request of round {round.id}")
    return round.id, rows


def _scored(config: Config, round: Round) -> Iterator[pa.Table]:
    """The rows as they are in the file, each with its predictions."""
    opened, sources = round.opened, sources_of(config)
    window = restore_window(opened.rolling) if opened.rolling else None
    if not window and identity.digests(sources) != opened.digests:
        names = " and ".join(opened.sources.values())
        raise InputError(f"the data is not what round {round.id} read; restore {names}")
    inputs = load_inputs(config, sources, Store.of(config), window, opened.challengers)
    predict = inputs.contest(round.candidates, opened.baseline).predict
    classes = inputs.dataset.all_classes
    for part in inputs.dataset.traffic:
        cells = part.rows.table.cells
        for name, values in _columns(round, predict(part.rows), classes.names if classes else ()):
            cells = cells.append_column("_" * (name in cells.column_names) + name, [values])
        yield cells


def _logged(config: Config, round: Round) -> Iterator[pa.Table]:
    routings = {entry.routing.stage: entry.routing for entry in round.routed}
    if not (routing := routings.get(config.proving_stage)):
        return
    classes, rewarded = routing.terms.classes or (), config.feedback_field == "reward"
    with closing(EventStore(config)) as events:
        events.require(routing)
        for seen in Reader(events, routing, config).closed(0.0, inf):
            sizes = np.diff(seen.truth.starts, append=seen.predictions.shape[-1])
            labels: Any = seen.truth.labels.repeat(sizes) if rewarded else seen.truth.labels
            labels = np.array(classes)[labels.astype(int)] if classes and not rewarded else labels
            given = {
                "request_id": np.repeat(seen.ids, sizes),
                "served": np.array(routing.versions)[seen.draws.served].repeat(sizes),
                config.feedback_field: pa.array(labels, mask=~seen.labelled.repeat(sizes)),
            }
            yield pa.table(given | dict(_columns(round, seen.predictions, classes)))


def _columns(
    round: Round, predictions: Floats, classes: Sequence[str]
) -> Iterator[tuple[str, Floats]]:
    """A column for each model; among more than two classes, one for each class."""
    names = ["baseline", *(candidate.name.replace(" ", "_") for candidate in round.candidates)]
    for name, own in zip(names, predictions, strict=True):
        if len(classes) > 2:
            yield from ((f"{name}_{label}", each) for label, each in zip(classes, own, strict=True))
        else:
            yield name, own[1] if classes else own
