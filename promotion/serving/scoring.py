"""`promotion score`: a file served as a router would serve it, a batch at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from mlflow.models import Model

from promotion.arrays import Ints
from promotion.config import Config
from promotion.data.sources import source_of
from promotion.data.tables import SVMLIGHT_QUERY, Table
from promotion.data.writing import writing
from promotion.errors import EventStoreError, InputError, PromotionError
from promotion.lifecycle.frozen_model import Record
from promotion.models.features import Features
from promotion.models.outputs import Output
from promotion.models.readings import as_sent
from promotion.serving.dispatch import UnscoredError, by_production
from promotion.serving.router import Router

# Between two writes to the event store. Two such calls fit in the recorder's backlog.
CALL_ROWS, CALL_CELLS = 10_000, 200_000


class Scored(Record):
    """What came of a file. `logged` counts a request once for each stage that is running."""

    rows: int
    logged: int
    production: str


class TableRows(Features):
    """A file's rows: raw cells for our own models, and typed columns for anyone else's."""

    joinable = False

    def __init__(self, table: Table) -> None:
        frame = table.cells.to_pandas(date_as_object=False, integer_object_nulls=True)
        super().__init__(frame, table.cells.nbytes)
        self._table = table

    def __getitem__(self, index: Ints) -> Features:
        return self if len(index) == len(self) else TableRows(self._table[index])

    def column(self, name: str) -> list[Any]:
        return super().column(self._table.find(name) or name)

    def for_pyfunc(self, model: Model) -> Any:
        return as_sent(self._table, model.get_input_schema())


def score(config: Config, file: str, out: str, progress: Callable[[int], object]) -> Scored:
    """Write a prediction for each row of `file`. `progress` is told the rows read so far."""
    if Path(file).resolve() == Path(out).resolve():
        raise InputError(f"--out would write over {file}")
    with writing(out) as write, Router(config, interactive=False) as router:
        source = source_of((file,), Path.cwd(), "FILE", config.data.header)
        if config.live and (problem := router.follower.problem):
            raise PromotionError(f"a live round might miss these rows: {problem}")
        with ThreadPoolExecutor(2) as pool:
            pending, first = deque[Future[pa.Table]](), 0
            for table, starts in _whole_requests(source.batches(), config):
                pending.append(pool.submit(_answer, router, table, starts, source.digest, first))
                first += len(table.cells)
                # Two batches at once keep the cores busy, where our own model alone serves them.
                while len(pending) > 2 * _is_plain(router):
                    write(pending.popleft().result())
                progress(first)
            for future in pending:
                write(future.result())
        router.exchange_alarms()
        logged = router.dispatcher.recorder.counts["logged"]
        return Scored(rows=first, logged=logged, production=router.follower.routes.version)


def _answer(router: Router, table: Table, starts: Ints, digest: str, first: int) -> pa.Table:
    """The output for a batch, which begins at that row of the file with that digest."""
    given = _own_ids(table, starts, router.config)
    ids = _numbered(digest, first + starts) if given is None else given
    try:
        output = _serve(router, _inputs(table, router.config), starts, ids, given is not None)
    except UnscoredError as error:
        raise type(error)(f"{table.name}: {error}") from None
    if router.config.task == "ranking":
        ids = ids.take(np.arange(len(ids)).repeat(np.diff(starts, append=len(output))))
    return pa.table({"request_id": ids, **_columns(output)})


def _is_plain(router: Router) -> bool:
    return router.follower.routes.production.ours and not _stores_rows(router)


def _stores_rows(router: Router) -> bool:
    return bool(router.follower.routes.experiments or router.config.online.keep_features)


def _whole_requests(batches: Iterable[Table], config: Config) -> Iterator[tuple[Table, Ints]]:
    """Batches that cut no query in two, each with the first rows of its requests."""
    rest = None
    for table in batches:
        if config.task != "ranking":
            yield table, np.arange(len(table.cells))
            continue
        table = Table.join(table.name, [rest, table]) if rest else table
        name = SVMLIGHT_QUERY if table.sparse else str(config.data.group)
        queries = pd.factorize(table.column(name, "set data.group").text().to_pandas())[0]
        starts = np.flatnonzero(np.diff(queries, prepend=-2))
        if len(starts) > len(np.unique(queries)):
            raise table.column(name).error("a query's rows must be adjacent; sort by this column")
        rest = replace(table, cells=table.cells[starts[-1] :])
        if len(starts) > 1:
            yield replace(table, cells=table.cells[: starts[-1]]), starts[:-1]
    if rest:
        yield rest, np.array([0])


def _own_ids(table: Table, starts: Ints, config: Config) -> pa.ChunkedArray | None:
    name = next(filter(table.find, filter(None, (config.data.id, "request_id"))), None)
    if name is None:
        return None
    ids = table.column(name).text(missing=("",))
    if ids.null_count:
        raise table.column(name).error(f"{ids.null_count:,} rows have no id; fill them in")
    return ids if len(starts) == len(ids) else ids.take(starts)


def _numbered(digest: str, rows: Ints) -> pa.Array:
    """Ids that are the same whenever this file is scored, so that a rerun is seen as a retry."""
    return pc.binary_replace_slice(pa.array(rows + 1).cast(pa.string()), 0, 0, f"{digest[:12]}-")


def _inputs(table: Table, config: Config) -> Table:
    """Without the columns that no caller would send."""
    unsent = {config.label, *config.data.ignore, *config.logged_columns} - {*config.online.segments}
    found = {table.find(name) for name in unsent if name} - {None}
    return replace(table, cells=table.cells.drop_columns([*found]))


def _serve(router: Router, table: Table, starts: Ints, ids: pa.Array, own_ids: bool) -> Output:
    routes, config = router.follower.routes, router.config
    if not (_stores_rows(router) or (config.live and own_ids)):
        return by_production(routes, TableRows(table))
    for unit in filter(None, (e.config.data.unit for e in routes.experiments)):
        table.column(unit, "a live round needs it, since it is data.unit")
    rows, step = len(table.cells), max(1, min(CALL_ROWS, CALL_CELLS // table.cells.num_columns))
    ranking, names, outputs = config.task == "ranking", ids.to_pylist(), list[Any]()
    for call, (start, end) in enumerate(pairwise([*(starts if ranking else starts[::step]), rows])):
        features = TableRows(replace(table, cells=table.cells[start:end]))
        own = names[call : call + 1] if ranking else names[start:end]
        outputs.append(router.serve(features, own).predictions)
        if end // step > start // step or end == rows:
            _flush(router)
    if isinstance(outputs[0], pd.DataFrame):
        return pd.DataFrame(pd.concat(outputs, ignore_index=True))
    return np.asarray(np.concatenate(outputs))


def _flush(router: Router) -> None:
    """Log all that was served. A service would rather drop some; a batch job can run again."""
    recorder = router.dispatcher.recorder
    recorder.flush()
    problem = recorder.problem or router.dispatcher.assigner.problem
    if problem or recorder.counts["dropped"] or recorder.counts["unkept"]:
        cause = problem or "they are too large for the backlog"
        raise EventStoreError(f"some rows could not be logged, so nothing is written: {cause}")


def _columns(output: Output) -> dict[str, Any]:
    """A model that gives several numbers gets a column for each, and the largest one's name."""
    if output.ndim == 1 or output.shape[1] == 1:
        return {"prediction": np.asarray(output).ravel()}
    frame = pd.DataFrame(output).rename(columns=str)
    likeliest = pa.array(frame.columns, pa.string()).take(frame.to_numpy().argmax(axis=1))
    each = {f"probability_{name}": cells.to_numpy() for name, cells in frame.items()}
    return {"prediction": likeliest, **each}
