"""Traffic of any size: checked once, then handed out in order, in parts of whole units and queries.

Memory holds a few numbers for each row. The rows themselves wait on disk, if there are many.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from promotion.arrays import Floats, Ints, Mask
from promotion.config import DAY, Config
from promotion.data.grouping import DAY_NUMBER, MANY_DAYS, Clue, confirmed, find_clues
from promotion.data.overlap import NO_MARKS, Audit, Footprint, LoneAudit, content, hashes, whole
from promotion.data.rows import Rows, in_order
from promotion.data.scratch import Spool
from promotion.errors import InputError
from promotion.online.blocks import Kind, slices


@dataclass(frozen=True)
class Part:
    """Consecutive requests of the traffic, few enough to hold in memory.

    `blocks` numbers each request's day or slice within all the traffic. `inferred` has a row of
    such numbers for each of the traffic's `inferred` columns.
    """

    rows: Rows
    blocks: Ints
    inferred: Ints


@dataclass(frozen=True, eq=False)
class Traffic:
    """The labelled rows that models are compared on, as parts in time order."""

    config: Config
    rows: int
    repeats: int  # rows that were left out as copies of others
    observations: int  # units, or else requests
    labels: pd.Series  # up to 1,000 distinct ones
    heaviest: float  # the largest weight; 0 if requests have none
    dated: bool
    kind: Kind  # of the blocks
    blocks: int
    days: Floats  # each block's day or period, unless they are slices
    inferred: dict[str, Kind]  # other columns that show which requests belong together
    queries: Ints  # their hashes
    footprint: Footprint
    unlabelled: Spool  # tables of the rows that have no label
    pieces: Spool
    parts: list[list[int]]  # the numbers of each part's pieces

    def __len__(self) -> int:
        return len(self.parts)

    def __iter__(self) -> Iterator[Part]:
        for part in self.parts:
            pieces, ranks, blocks = zip(*map(self.pieces.get, part), strict=True)
            order = np.argsort(np.concatenate(ranks), kind="stable")
            rows = in_order(Rows.join(pieces)[order])
            numbers = np.concatenate(blocks, axis=1)[:, order[rows.starts]]
            yield Part(rows, numbers[0], numbers[1:])

    def weights(self, rows: Rows) -> Floats | None:
        """Read each request's weight, scaled so that the heaviest in all the traffic is 1."""
        weights = rows.weights(self.config) if self.heaviest else None
        return None if weights is None else weights / self.heaviest

    def has_query(self, queries: Ints) -> Mask:
        """Whether each of these hashes is that of a query with labels."""
        return np.isin(queries, self.queries)

    def days_of(self, rows: Rows) -> Ints:
        """Find the block of each unlabelled request; one past the last if its day has no labels."""
        if self.kind == "slices" or rows.times is None:
            return np.zeros(len(rows.starts), dtype=np.int64)
        times = rows.times.values[rows.starts]
        places = pd.Index(self.days).get_indexer(pd.Index(times // DAY if self.dated else times))
        return np.where(places >= 0, places, self.blocks)


def read_traffic(
    batches: Iterable[Rows], audit: Audit | LoneAudit | None, config: Config, unlabelled: Spool
) -> Traffic:
    """Check every batch, leave out repeats, and sort the rows into parts and blocks.

    `batches` may fill `unlabelled` as they are read.
    """
    spool, sizes, labels, heaviest = Spool(), list[int](), pd.Series(), 0.0
    found: dict[str | Clue, list[Any]] = defaultdict(list)
    for rows in batches:
        if not sizes:
            clues = find_clues(rows, config, audit.train if audit else None)
            dated, weighted = bool(rows.times and rows.times.dated), _has_weights(rows, config)
        for name, values in _keys(rows, audit, clues).items():
            found[name].append(values)
        sizes.append(len(rows))
        labels = pd.Series([*labels, *rows.labels.unique()[:1000]], name=rows.labels.name)
        labels = labels.drop_duplicates()[:1000]
        if weighted and (weights := rows.weights(config)) is not None:
            heaviest = max(heaviest, float(weights.max()))
        spool.add(rows, rows.table.size)
    if weighted and not heaviest:
        raise InputError(f'every row of traffic has "{config.data.weight}" 0, so none counts')
    keys = {name: np.concatenate(found.pop(name)) for name in tuple(found)}

    order: Ints = (
        np.argsort(keys["time"], kind="stable") if "time" in keys else np.arange(sum(sizes))
    )
    footprint = Footprint(np.empty(0), NO_MARKS)
    if audit:
        audit.finish()
        if not config.rolling:  # whose duplicates are dropped when its rows are parsed
            order = order[~_repeats(keys["hash"], keys.get("query"), audit)[order]]
        footprint = Footprint.of(keys["time"][order] if dated else None, keys.pop("hash")[order])
    # From here on, arrays follow `order`, and things are numbered by first appearance.
    requests, queries = np.arange(len(order)), NO_MARKS
    if "query" in keys:
        requests, queries = pd.factorize(keys["query"][order])
    groups = pd.factorize(keys["unit"][order])[0] if "unit" in keys else requests
    firsts = order[_firsts(requests)]
    inferred = confirmed({c: keys[c][firsts] for c in keys if isinstance(c, Clue)})
    kind, own, days = _blocks(keys.get("time"), firsts, dated, config)
    keys.clear()
    blocks = np.array([own, *inferred.values()], dtype=np.int32)
    return Traffic(
        config=config,
        rows=sum(sizes),
        repeats=sum(sizes) - len(order),
        observations=int(groups.max()) + 1,
        labels=labels,
        heaviest=heaviest,
        dated=dated,
        kind=kind,
        blocks=int(own[-1]) + 1,
        days=days,
        inferred={clue.column: clue.kind for clue in inferred},
        queries=queries,
        footprint=footprint,
        unlabelled=unlabelled,
        pieces=spool,
        parts=_into_parts(spool, np.cumsum(sizes), order, requests, groups, blocks),
    )


def _blocks(
    times: Floats | None, firsts: Ints, dated: bool, config: Config
) -> tuple[Kind, Ints, Floats]:
    """Cut requests into blocks: their kind, each request's block, and each block's day."""
    fewest = config.online.min_days
    if times is not None:
        times = times[firsts]
        numbers, days = pd.factorize(times // DAY if dated else times)
        if dated or (DAY_NUMBER.fullmatch(config.data.time or "") and not (times % 1).any()):
            return "days", numbers, days
        if max(fewest, 2) <= len(days) <= min(MANY_DAYS, len(firsts) / 2):
            return "periods", numbers, days
    return "slices", slices(len(firsts), fewest), np.empty(0)


def _into_parts(
    spool: Spool, ends: Ints, order: Ints, requests: Ints, groups: Ints, blocks: Ints
) -> list[list[int]]:
    """Replace each spooled batch by a piece for each part, and return each part's pieces."""
    counts = np.bincount(groups)
    # Parts end where batches did, so that rows which came in order need not move.
    part = np.searchsorted(ends, counts.cumsum() - counts, "right").astype(np.int32)[groups]
    place = np.full(ends[-1], -1, dtype=np.int32)
    place[order] = np.arange(len(order))
    pieces = defaultdict(list)
    for batch, places in enumerate(np.split(place, ends[:-1])):
        rows, targets = spool.pop(batch), np.where(places >= 0, part[places], -1)
        for target in np.unique(targets[targets >= 0]):
            chosen = places[targets == target]
            rank = requests[chosen] * np.int64(ends[-1]) + chosen
            piece = rows[targets == target], rank, blocks[:, requests[chosen]]
            pieces[target].append(spool.add(piece, piece[0].table.size))
    return [pieces[target] for target in sorted(pieces)]


def _has_weights(rows: Rows, config: Config) -> bool:
    name = config.data.weight and rows.table.find(config.data.weight)
    return bool(name) and rows.table.column(str(name)).text().null_count < len(rows)


def _keys(rows: Rows, audit: Audit | LoneAudit | None, clues: list[Clue]) -> dict[str | Clue, Any]:
    keys: dict[str | Clue, Any] = {clue: clue.keys(rows) for clue in clues}
    if audit:
        audit.add(rows, contents := content(rows))
        keys["hash"] = whole(rows, contents) if rows.queries is None else contents
    if rows.times:
        keys["time"] = rows.times.values
    names = {"unit": rows.units, "query": rows.queries}
    return keys | {key: hashes(ids) for key, ids in names.items() if ids is not None}


def _repeats(rows: Ints, queries: Ints | None, audit: Audit | LoneAudit) -> Mask:
    """Mark the rows that are copies of earlier ones. Whole queries never repeat by chance."""
    if queries is None:
        return audit.repeats(rows)
    codes, distinct = pd.factorize(queries)
    contents = np.zeros(len(distinct), dtype=np.uint64)
    np.add.at(contents, codes, rows)
    return pd.Index(contents).duplicated()[codes]


def _firsts(numbers: Ints) -> Mask:
    """Mark where each number first appears, given that they appear in order."""
    return np.diff(np.maximum.accumulate(numbers), prepend=-1) > 0


def ahead[T](items: Iterable[T]) -> Iterator[T]:
    """Yield the same items, making each in another thread while the one before it is in use."""
    wrapped = ([item] for item in items)
    with ThreadPoolExecutor(1, thread_name_prefix="promotion-ahead") as pool:
        coming: Future[list[T]] = pool.submit(next, wrapped, [])
        while ready := coming.result():
            coming = pool.submit(next, wrapped, [])
            yield ready.pop()
