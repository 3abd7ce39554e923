"""Broken periods: whether each kind of fault is detected, and what it then costs production."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.stats import gmean

from benchmarks import lifetime, retraining
from benchmarks.lifetime import PEERS, SEED, land, present, production_loss, sampled
from benchmarks.row import Row
from harness.lifetimes import BUSINESS_TABLES, FAULTS, PERIODS, Growing
from promotion.data.tables import Table
from promotion.data.windows import Timeline
from promotion.data_quality.validation import DataQualityReport, validate_rows

# Losses are measured after a fault in this period.
SPOILED = 2
AFTERWARDS = range(SPOILED + 1, PERIODS + 1)
# The slow peers are tried on one set and one period, for this many seconds.
ONE_SET, BUDGET = "bike", 15

# By fault, with a row for each period: ours, and LightGBM's.
Losses = dict[str | None, np.ndarray]


def validate_period(growing: Growing, period: int, fault: str | None) -> DataQualityReport:
    def timeline(parts: list[pd.DataFrame]) -> Timeline:
        cells = pa.Table.from_pandas(pd.concat(parts), preserve_index=False)
        return Timeline.of(Table("landing", cells), config)

    *before, new = growing.parts()[: period + 1]
    with tempfile.TemporaryDirectory() as folder:
        config = growing.project(Path(folder)).config
    whole = timeline([*before, growing.spoil(new, fault) if fault else new])
    window = whole.next_window(timeline(before).times.max(), -np.inf, np.inf)
    return validate_rows(whole, window, np.inf)[0]


def is_detected(growing: Growing, period: int, fault: str) -> bool:
    """Whether a label fault is held, or another fault raises an alert and holds nothing."""
    report = validate_period(growing, period, fault)
    if "labels" in fault or (fault == "changed units" and growing.task == "regression"):
        return report.label_anomaly is not None
    return bool(report.findings) and report.label_anomaly is None


def with_fault(growing: Growing, fault: str | None) -> list[pd.DataFrame]:
    parts = growing.parts()
    return [growing.spoil(p, fault) if fault and n == SPOILED else p for n, p in enumerate(parts)]


@lifetime.training_once()
def losses_afterwards(name: str, faults: Sequence[str] = FAULTS) -> Losses:
    """Under each fault, our loss and LightGBM's in each later period. Nobody approves anything."""
    growing, found = sampled()[name], {}
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "project")).mkdir()
        project = growing.project(folder, seed=SEED)
        for period in range(1, SPOILED + 1):
            land(project, period, growing.parts()[period - 1])
            project.promote()
        before = shutil.copytree(folder, Path(scratch, "before"))
        for fault in (None, *faults):
            shutil.rmtree(folder / "landing")
            shutil.copytree(before, folder, dirs_exist_ok=True)
            parts, found[fault] = with_fault(growing, fault), []
            for period in AFTERWARDS:
                land(project, period, parts[period - 1])
                project.promote()
                history = pd.concat(parts[:period]).dropna(subset="y")
                theirs = retraining.lightgbm(
                    growing.task, history, lifetime.scored(growing, period)
                )
                ours = production_loss(project, growing, period)
                found[fault].append((ours, lifetime.loss(growing, period, theirs)))
    return {fault: np.array(losses) for fault, losses in found.items()}


def loss_rows(found: dict[str, Losses]) -> Iterator[Row]:
    """Each side's loss after a fault, over its own in the clean run.

    The next period is served by a model that could not learn from the broken one, so the later
    ones are also shown alone.
    """
    faults = [fault for fault in next(iter(found.values())) if fault]
    for fault, (first, when) in product(faults, enumerate(["", ", from the next round on"])):
        each = {n: f[fault][first:].sum(0) / f[None][first:].sum(0) for n, f in found.items()}
        ours, theirs = gmean([*each.values()])
        note = ", ".join(f"{name} {own:.3f}" for name, (own, _) in each.items())
        yield Row(f"broken_loss, {fault}{when}", ours, 1.03, target=1, note=note)
        yield Row(f"broken_loss, {fault}{when}, LightGBM", ours, theirs)


def slow_peer_rows(found: dict[str, Losses]) -> Iterator[Row]:
    if growing := sampled().get(ONE_SET):
        ours = {fault: losses[0][0] for fault, losses in found[ONE_SET].items()}
        for peer in PEERS:
            theirs = {
                fault: lifetime.theirs(
                    growing, peer, with_fault(growing, fault)[: SPOILED + 1], BUDGET
                )[0]
                for fault in ours
            }
            for fault in FAULTS:
                name = f"broken_loss, {fault}, {peer}, the next period of {ONE_SET}"
                yield Row(name, ours[fault] / ours[None], theirs[fault] / theirs[None])


def rows() -> Iterator[Row]:
    found = dict(zip(sampled(), lifetime.in_parallel(losses_afterwards, sampled()), strict=True))
    yield from loss_rows(found)
    yield from slow_peer_rows(found)
    yield from detection_rows()


def detection_rows() -> Iterator[Row]:
    periods = range(1, PERIODS + 1)
    for fault in FAULTS:
        counts = {
            name: sum(is_detected(growing, period, fault) for period in periods)
            for name, growing in present().items()
        }
        share = np.mean([*counts.values()]) / PERIODS
        note = ", ".join(f"{name} {count}" for name, count in counts.items())
        yield Row(f"periods_detected, {fault}", share, 1.0, 1, higher_is_better=True, note=note)
    tables = present() | present(BUSINESS_TABLES)
    has_alert = [
        bool(validate_period(growing, period, None).findings)
        for growing, period in product(tables.values(), periods)
    ]
    note = f"{sum(has_alert)} of {len(has_alert)}"
    yield Row("clean_periods_with_alert", np.mean(has_alert), 1 / 50, target=1, note=note)
