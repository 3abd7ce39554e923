"""`make bench`: print every row, and write them to build/bench.json."""

import json
import os
import tempfile
import time
import traceback
from importlib import import_module
from math import isfinite
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

# The README's comparisons come first, and the suites that play whole lifetimes last.
SUITES = (
    *("gateway", "shadow", "suggestion", "commands", "report", "rounds"),
    *("proofs", "clicks", "guarantee", "live", "verdicts", "days", "coverage"),
    *("interfaces", "streaming", "tables", "ageing", "lifetime", "business", "broken", "ablation"),
)
RESULTS = Path("build/bench.json")

Results = dict[str, dict[str, float | None]]


def run(suite: str, results: Results) -> None:
    """Print a suite's rows, and add them to the results."""
    table = Table("Row", "Ours", "Peer", "Ratio", "Target", "Note")
    started = time.monotonic()
    for row in import_module(f"benchmarks.{suite}").rows():
        figures = {"ours": row.ours, "peer": row.peer, "ratio": row.ratio}
        results[row.name] = {k: float(v) if isfinite(v) else None for k, v in figures.items()}
        typer.echo(f"{row.name}: {row.ours:.5g} against {row.peer:.5g}", err=True)
        met = "met" if row.ratio >= (row.target or 0) else "missed"
        target = "" if row.target is None else f"{row.target:g}, {met}"
        shown = (f"{v:,.0f}" if v >= 1000 else f"{v:.4g}" for v in figures.values())
        table.add_row(row.name, *shown, target, row.note)
    table.title = f"{suite}, in {time.monotonic() - started:.0f} s"
    Console(width=150).print(table)


def main(
    suites: Annotated[list[str] | None, typer.Argument(help=", ".join(SUITES))] = None,
) -> None:
    if unknown := set(suites or ()) - set(SUITES):
        raise typer.BadParameter(f"no suite is named {unknown.pop()}; use {', '.join(SUITES)}")
    RESULTS.parent.mkdir(exist_ok=True)
    searches = tempfile.TemporaryDirectory()
    os.environ.setdefault("BENCH_SEARCHES", searches.name)
    # Some suites alone replace their own rows, and leave the others'.
    results = json.loads(RESULTS.read_text()) if suites and RESULTS.exists() else {}
    failed = []
    for suite in suites or SUITES:
        try:
            run(suite, results)
        except Exception:  # noqa: BLE001 (hours of other suites need not be lost with it)
            traceback.print_exc()
            failed.append(suite)
        RESULTS.write_text(json.dumps(results, indent=2) + "\n")
    if failed:
        raise SystemExit(f"These suites failed: {', '.join(failed)}")


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(main)
    app()
