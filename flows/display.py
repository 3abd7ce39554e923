"""Results and progress for a terminal. Text from users' files is never read as markup."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars
from rich.table import Table
from rich.text import Text

from promotion.report.markdown import capitalised, number

if TYPE_CHECKING:
    from promotion.config import Config
    from promotion.events.feedback import Loaded
    from promotion.rounds.backtest import Backtest
    from promotion.rounds.forecast import Outlook
    from promotion.rounds.runner import Progress
    from promotion.rounds.status import History, PastRound, Result

COLOURS = {
    "promoted": "green",
    "refreshed": "green",
    "kept": "yellow",
    "rolled_back": "red",
    "worse": "red",
}
UNANSWERED = (
    "Nobody answers a hold in a replay, so production stayed as it was. In use, "
    "`promotion approve` would ship a model of rows that are right."
)


def console(stderr: bool = False) -> Console:
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 140  # a log need not fold
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """Bars on a terminal. In a log, where nothing can be redrawn, a line every quarter."""
    errors = console(stderr=True)
    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    tasks: dict[str, TaskID] = {}
    logged: set[tuple[str, int]] = set()

    def show(step: str, done: int, total: int) -> None:
        if step not in tasks:
            tasks[step] = bars.add_task(step, total=total)
        bars.update(tasks[step], completed=done)
        mark = step, 4 * done // total if total >= 20 else 0
        if not errors.is_terminal and mark not in logged:
            logged.add(mark)
            errors.print(f"{step}: {done} of {total}" if total >= 20 else step)

    with Bars(
        *columns, console=errors, disable=not errors.is_terminal, redirect_stdout=False
    ) as bars:
        yield show


@contextmanager
def row_count() -> Iterator[Callable[[int], None]]:
    """A running count on a terminal, for work whose total is not known."""
    errors = console(stderr=True)
    columns = TextColumn("{task.completed:,} rows"), TimeElapsedColumn()
    with Bars(*columns, console=errors, disable=not errors.is_terminal, transient=True) as bars:
        task = bars.add_task("", total=None)
        yield lambda rows: bars.update(task, completed=rows)


def show_result(result: Result) -> None:
    out = console()
    if result.candidates:
        out.print(_candidates(result))
    named = [(capitalised(c.name), c) for c in result.candidates]
    origins = (f"{name} is {c.challenger}." for name, c in named if c.challenger and c.registered)
    objections = (f"{name} {c.objection}." for name, c in named if c.objection)
    for note in (*origins, *result.notes, *objections):
        out.print(note, style="dim", soft_wrap=True)
    headline = _coloured(result.outcome, "bold ") + ": " if result.outcome else Text()
    out.print(headline + result.reason, soft_wrap=True)
    out.print(f"Production: {f'version {result.production}' if result.production else 'none'}")
    for alert in result.alerts:
        out.print(Text(f"Alert ({alert.kind}): ", "bold yellow") + alert.message, soft_wrap=True)
    if result.next_step:
        out.print(f"Next: {result.next_step}", soft_wrap=True)


def show_month(name: str, result: Result) -> None:
    outcome = _coloured(str(result.outcome), "bold ")
    console().print(Text(f"\n{name}: ") + outcome + f". {result.reason}", soft_wrap=True)


def show_history(history: History) -> None:
    table = Table("Opened (UTC)", "Round", "Outcome", "Alpha", "Why", box=box.SIMPLE_HEAD)
    for column in table.columns[:4]:
        column.no_wrap = True
    lines = [(r.opened, r.round, *_as_it_ended(r)) for r in history.rounds]
    lines += [(r.at, "", "rollback", "", r.reason) for r in history.rollbacks]
    for time, round, outcome, alpha, reason in sorted(lines):
        table.add_row(f"{time:%Y-%m-%d %H:%M}", round, _coloured(outcome), alpha, reason)
    out = console()
    out.print(table if lines else "No round has run yet.")
    out.print("Alpha is the most that a round's chance of a false proof can be.")
    spent = f"Alpha spent: {history.alpha_spent:.3g} in all"
    against = f", {history.alpha_against_production:.3g} against version {history.production}"
    out.print(f"{spent}{against * bool(history.production)}.")


def show_loaded(loaded: Loaded) -> None:
    troubles = {
        "Too late to count": loaded.late,
        "Matching no single request": loaded.unmatched,
        "Rows without a value": loaded.blank,
    }
    counts = {"Records stored": loaded.accepted} | {what: n for what, n in troubles.items() if n}
    console().print("\n".join(f"{what}: {count:,}" for what, count in counts.items()))


def show_outlook(outlook: Outlook, config: Config) -> None:
    table, limit = Table.grid(padding=(0, 3)), f"{config.online.max_days:g} days"
    proof = "never"
    if outlook.requests and outlook.days:
        proof = f"about {outlook.requests:,} {outlook.counting}, and {outlook.days:.3g} days"
    table.add_row(
        "Proof",
        f"{outlook.reward}, in {outlook.stage}, among {config.search.candidates} candidates",
    )
    table.add_row("Traffic", f"{outlook.rate:,.0f} {outlook.counting} a day")
    table.add_row(f"Smallest gain proven in {limit}", number(outlook.detectable_gain) or "none")
    if outlook.gain is not None:
        table.add_row(f"To prove a gain of {number(outlook.gain)}", proof)
        table.add_row(f"Candidates resolved in {limit}", f"up to {outlook.arms}")
    console().print(table)
    console().print("\n".join(outlook.notes), style="dim", soft_wrap=True)


def show_backtest(found: Backtest, plot: Path) -> None:
    headings = "From", "Rows", "Round", "This config", "Retrained", "Never retrained"
    table = Table(*headings, title=f"Loss by period: {found.metric}", box=box.SIMPLE_HEAD)
    for p in found.periods:
        losses = map(number, (p.loss, p.retrained, p.never_retrained))
        table.add_row(p.start, f"{p.rows:,}", _coloured(p.outcome or ""), *losses)
    table.add_row("All", "", "", *map(number, (found.loss, found.retrained, found.never_retrained)))
    (out := console()).print(table)
    for p in found.periods:
        if p.outcome not in ("promoted", "refreshed", "waiting"):
            out.print(f"The round before {p.start}: {p.reason}", style="dim", soft_wrap=True)
    if any(p.outcome == "awaiting_approval" for p in found.periods):
        out.print(UNANSWERED, soft_wrap=True)
    peers = {
        "retraining a default XGBoost": found.retrained,
        "never retraining": found.never_retrained,
    }
    for habit, loss in peers.items():
        if found.loss is not None and loss:
            change = (found.loss - loss) / abs(loss)
            side = "above" if change > 0 else "below"
            out.print(f"The loss is {abs(change):.1%} {side} that of {habit}.")
    out.print(f"The chart is in {plot}", soft_wrap=True)


def _as_it_ended(past: PastRound) -> tuple[str, str, str]:
    """A round's outcome, alpha and reason. A rollback has a line of its own."""
    outcome, reason = past.outcome.value, past.reason
    if outcome == "rolled_back" and past.winner:
        outcome = "refreshed" if past.refresh else "promoted"
    elif outcome == "rolled_back":
        outcome, reason = "cancelled", "A rollback ended it, and any wait for approval."
    return outcome, f"{past.alpha:.2g}", reason


def _candidates(result: Result) -> Table:
    from promotion.config import shown_as  # slow to import
    from promotion.report.story import gain

    rows = [
        {
            "Version": c.version,
            f"Offline\n{shown_as(result.metric or '')}": number(c.offline),
            "Gain": "" if (share := gain(c)) is None else f"{share:+.1%}",
            "Advantage": number(c.advantage),
            "Lower": number(c.lower),
            "Upper": number(c.upper),
            "Per\nrequest": number(c.per_request),
            "Seen": f"{c.observations:,}",
            "Served": "" if c.served is None else f"{c.served:,}",
            "Verdict": c.verdict or "",
        }
        for c in result.candidates
    ]
    table = Table(title=f"Round {result.round}", box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    shown = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    for heading in shown:
        table.add_column(
            heading, justify="left" if heading == "Verdict" else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*(_coloured(row[heading]) for heading in shown))
    return table


def _coloured(word: str, weight: str = "") -> Text:
    return Text.assemble((word, weight + COLOURS.get(word, "default")))
