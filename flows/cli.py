"""The `promotion` command. Each command imports what it needs, so that `--help` is quick."""

import getpass
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from promotion.errors import InputError
from promotion.report import markdown

from . import display
from .environment import collect_less
from .reporting import reporting

if TYPE_CHECKING:
    from promotion.config import Config
    from promotion.lifecycle.frozen_model import Record
    from promotion.rounds.status import Result

app = typer.Typer(
    help="Decide which model runs in production.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

DEFAULT_CONFIG = Path("promotion.toml")
UNEXPECTED_OUTCOME = 3

ConfigPath = Annotated[Path, typer.Option("--config", help="The config file.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Version = Annotated[int | None, typer.Option(help="Refuse unless this is the version that waits.")]
By = Annotated[str | None, typer.Option(help="Who decides; by default, your login.")]
Out = Annotated[str, typer.Option(metavar="FILE", help="Ends in .csv or .parquet.")]
Reason = Annotated[str, typer.Option(help="Why, for the record.")]
Expect = Annotated[
    Literal["promoted", "refreshed", "kept", "waiting", "awaiting_approval", "rolled_back"] | None,
    typer.Option(metavar="OUTCOME", help="Exit with status 3 on any other outcome."),
]


@app.callback()
def _start() -> None:
    collect_less()


@app.command()
def init(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="Your history.")],
    label: Annotated[
        str | None, typer.Option(help="The column to predict, by name or number.")
    ] = None,
    config: ConfigPath = DEFAULT_CONFIG,
    as_json: Json = False,
    traffic: Annotated[str | None, typer.Option(help="Newer rows, in place of a holdout.")] = None,
    task: Literal["binary", "multiclass", "regression", "ranking"] | None = None,
    name: Annotated[str | None, typer.Option(help="The registered model.")] = None,
) -> None:
    """Write a config from a look at your file."""
    with reporting(as_json):
        from .init import write_config

        found = write_config(config, files, traffic, label, task, name)
    if as_json:
        typer.echo(json.dumps({"config": str(config), **vars(found)}))
    else:
        written = config.read_text(encoding="utf-8")
        first = "backtest" if _load(config).rolling else "promote"
        typer.echo(
            f"{written}\nWrote {config}. Check it, then run: promotion {first} --config {config}"
        )


@app.command()
def promote(
    config: ConfigPath = DEFAULT_CONFIG,
    as_json: Json = False,
    expect: Expect = None,
    again: Annotated[bool, typer.Option("--again", help="Repeat a finished round.")] = False,
    challenger: Annotated[
        list[str] | None,
        typer.Option(metavar="URI", help="Also test this MLflow model, or endpoint. Repeatable."),
    ] = None,
    summary: Annotated[
        typer.FileTextWrite | None,
        typer.Option(
            mode="a", encoding="utf-8", lazy=False, help="Append the verdict to this Markdown file."
        ),
    ] = None,
) -> None:
    """Search, stage and test candidates, and promote the one that is proven."""
    with reporting(as_json), display.progress_bars() as progress:
        settings = _load(config).with_challengers(challenger or ())
        from .runner import promote

        result = promote(settings, again, progress)
    if summary:
        summary.write(
            markdown.summary(
                result.outcome, result.reason, result.candidates, result.notes, result.alerts
            )
        )
    _report(result, as_json, expect)


@app.command()
def status(
    config: ConfigPath = DEFAULT_CONFIG, as_json: Json = False, expect: Expect = None
) -> None:
    """Show the latest outcome, and the version in production."""
    with reporting(as_json):
        settings = _load(config)
        from promotion.rounds.status import status

        result = status(settings)
    _report(result, as_json, expect)


@app.command()
def history(config: ConfigPath = DEFAULT_CONFIG, as_json: Json = False) -> None:
    """List every round and rollback, and the alpha spent."""
    with reporting(as_json):
        settings = _load(config)
        from promotion.rounds.status import history

        past = history(settings)
    _print(past, as_json, display.show_history)


@app.command()
def rollback(
    config: ConfigPath = DEFAULT_CONFIG,
    as_json: Json = False,
    expect: Expect = None,
    to: Annotated[int | None, typer.Option(metavar="VERSION", help="Restore this version.")] = None,
    by: By = None,
    reason: Reason = "",
) -> None:
    """Restore the version that production replaced, and end any open round."""
    with reporting(as_json):
        settings = _load(config)
        from promotion.rounds.machine import Machine

        result = Machine(settings).roll_back(None if to is None else str(to), *_signed(by, reason))
        _notify(settings)
    _report(result, as_json, expect)


@app.command()
def approve(
    config: ConfigPath = DEFAULT_CONFIG,
    as_json: Json = False,
    expect: Expect = None,
    version: Version = None,
    by: By = None,
    reason: Reason = "",
) -> None:
    """Promote the proven winner that awaits approval."""
    _report(_review(config, as_json, True, version, by, reason), as_json, expect)


@app.command()
def reject(
    config: ConfigPath = DEFAULT_CONFIG,
    as_json: Json = False,
    expect: Expect = None,
    version: Version = None,
    by: By = None,
    reason: Reason = "",
) -> None:
    """End the open round, and keep production."""
    _report(_review(config, as_json, False, version, by, reason), as_json, expect)


@app.command()
def deploy(
    config: ConfigPath = DEFAULT_CONFIG,
    as_json: Json = False,
    pool: Annotated[str | None, typer.Option(help="In place of schedule.work_pool.")] = None,
    serve: Annotated[
        bool, typer.Option("--serve", help="Run the schedules here, without a pool.")
    ] = False,
    worker_config: Annotated[
        Path | None, typer.Option(help="Where workers find the config.")
    ] = None,
) -> None:
    """Schedule the round and the monitor in Prefect."""
    with reporting(as_json):
        settings = _load(config)
        from . import deployment

        if serve:
            return deployment.serve(settings)
        pool = pool or settings.schedule.work_pool
        names = deployment.deploy(settings, pool, worker_config)
    said = f"Scheduled {' and '.join(names)}. Run them with: prefect worker start --pool {pool}"
    return typer.echo(json.dumps({"deployments": names, "work_pool": pool}) if as_json else said)


@app.command()
def ui(
    config: ConfigPath = DEFAULT_CONFIG, port: Annotated[int, typer.Option(min=1, max=65535)] = 5000
) -> None:
    """Open the MLflow UI on this model's registry."""
    with reporting(as_json=False):
        settings = _load(config)
        from .ui import open_ui

        open_ui(settings, port)


@app.command()
def serve(
    config: ConfigPath = DEFAULT_CONFIG,
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8080,
    host: Annotated[
        str, typer.Option(help="Any but loopback needs PROMOTION_TOKEN.")
    ] = "127.0.0.1",
    workers: Annotated[int, typer.Option(min=1, max=256, help="Processes that serve.")] = 1,
) -> None:
    """Serve production over HTTP, and run live rounds on its traffic."""
    with reporting(as_json=False):
        settings = _load(config)
        from promotion.serving.http.server import serve

        serve(settings, host, port, workers)


@app.command()
def score(
    file: Annotated[str, typer.Argument(help="The rows to predict for.")],
    out: Out,
    config: ConfigPath = DEFAULT_CONFIG,
    as_json: Json = False,
) -> None:
    """Predict for a file, which takes part in any live round."""
    with reporting(as_json), display.row_count() as progress:
        settings = _load(config)
        from promotion.serving.scoring import score

        scored = score(settings, file, out, progress)
    logged = f" {scored.logged:,} requests were logged for a live round." * bool(scored.logged)
    said = f"Wrote {scored.rows:,} predictions to {out}. Production is version {scored.production}."
    typer.echo(scored.model_dump_json() if as_json else said + logged)


@app.command()
def export(out: Out, config: ConfigPath = DEFAULT_CONFIG, as_json: Json = False) -> None:
    """Write the requests whose features were kept, joined to their labels."""
    with reporting(as_json):
        settings = _load(config)
        from promotion.events.export import export

        rows = export(settings, out)
    typer.echo(json.dumps({"rows": rows}) if as_json else f"Wrote {rows:,} rows to {out}.")


@app.command()
def predictions(
    out: Out,
    config: ConfigPath = DEFAULT_CONFIG,
    as_json: Json = False,
    round: Annotated[str | None, typer.Option(metavar="ID", help="By default, the latest.")] = None,
) -> None:
    """Write what each model of a round predicted, for each row of its traffic."""
    with reporting(as_json):
        settings = _load(config)
        from promotion.rounds.predictions import write_predictions

        id, rows = write_predictions(settings, round, out)
    said = f"Wrote {rows:,} rows of round {id} to {out}."
    typer.echo(json.dumps({"round": id, "rows": rows}) if as_json else said)


@app.command()
def feedback(
    file: Annotated[Path, typer.Argument(help="CSV or Parquet, with an id and a label or reward.")],
    config: ConfigPath = DEFAULT_CONFIG,
    as_json: Json = False,
) -> None:
    """Load late labels or rewards in bulk."""
    with reporting(as_json):
        settings = _load(config)
        from promotion.events.feedback import load_feedback

        loaded = load_feedback(settings, file)
    _print(loaded, as_json, display.show_loaded)


@app.command()
def plan(
    config: ConfigPath = DEFAULT_CONFIG,
    as_json: Json = False,
    rate: Annotated[
        float | None,
        typer.Option(min=1e-3, max=1e12, help="Labelled requests a day, or new units."),
    ] = None,
    gain: Annotated[
        float | None, typer.Option(help="The advantage that you hope to prove.")
    ] = None,
) -> None:
    """Forecast what your traffic can prove, and how long that will take."""
    with reporting(as_json):
        settings = _load(config)
        from promotion.rounds.forecast import forecast

        outlook = forecast(settings, rate, gain)
    _print(outlook, as_json, partial(display.show_outlook, config=settings))


@app.command()
def backtest(
    config: ConfigPath = DEFAULT_CONFIG,
    as_json: Json = False,
    every: Annotated[str, typer.Option(help="How often a round runs.")] = "30d",
    plot: Annotated[
        Path | None, typer.Option(help="Where to draw the chart; by default NAME-backtest.svg.")
    ] = None,
) -> None:
    """Replay rolling rounds over your history, against retraining and against not retraining."""
    with reporting(as_json), display.progress_bars() as progress:
        settings = _load(config)
        plot = plot or config.with_name(f"{settings.name}-backtest.svg")
        if not plot.parent.is_dir():
            raise InputError(f"--plot: there is no folder {plot.parent}")
        from .gp import GpProcess

        with GpProcess() as gp:
            gp.start()
            from promotion.report.plots import draw_backtest
            from promotion.rounds.backtest import backtest
            from promotion.rounds.runner import Runner

            found = backtest(settings, every, Runner(fit_kernel=gp.fit), progress)
        draw_backtest(found.periods, found.metric, plot)
    _print(found, as_json, partial(display.show_backtest, plot=plot))


def _load(path: Path) -> Config:
    from promotion.config import load_config

    return load_config(path)


def _review(
    path: Path, as_json: bool, approved: bool, version: int | None, by: str | None, why: str
) -> Result:
    with reporting(as_json):
        settings = _load(path)
        from promotion.lifecycle.records import Review
        from promotion.rounds.machine import Machine

        (who, why), which = _signed(by, why), None if version is None else str(version)
        result = Machine(settings).review(Review(approved=approved, version=which, by=who, why=why))
        _notify(settings)
    return result


def _signed(by: str | None, why: str) -> tuple[str, str]:
    if len(by or "") > 200 or len(why) > 2000:
        raise InputError("--by may have up to 200 characters, and --reason 2,000")
    return (by or "").strip() or getpass.getuser(), why.strip()


def _notify(config: Config) -> None:
    from .notification import notify

    notify(config)


def _print[R: Record](record: R, as_json: bool, show: Callable[[R], None]) -> None:
    if as_json:
        typer.echo(record.model_dump_json())
    else:
        show(record)


def _report(result: Result, as_json: bool, expect: str | None) -> None:
    _print(result, as_json, display.show_result)
    if expect and result.outcome != expect:
        typer.echo(f"Expected {expect}, but the outcome is {result.outcome}.", err=True)
        raise typer.Exit(UNEXPECTED_OUTCOME)
