"""The demo of a year: flights land month by month, and August's labels arrive flipped."""

import calendar
import shutil
from pathlib import Path

import typer

from promotion.config import load_config

from . import display
from .demo import load_flights
from .reporting import reporting

FOLDER = Path(".promotion/demo-year")
CONFIG = """\
name = "flight-delay"
task = "binary"
label = "late"
tracking_uri = "sqlite:///mlflow.db"

[data]
train = "landing"
time = "departure"
holdout = "new"

[search]
trials = {trials}
"""
FIRST_ROUND, SPOILED = 4, 8
# A sample, so that the year takes about two minutes on two cores.
FLIGHTS = 48_000


def play(folder: Path, trials: int, flights: int = FLIGHTS) -> list[str]:
    """Land each month and run a round, as a schedule would. Returns the outcomes."""
    from promotion.rounds.machine import Machine
    from promotion.rounds.runner import Runner

    from .gp import GpProcess

    (folder / "landing").mkdir(parents=True)
    (folder / "promotion.toml").write_text(CONFIG.format(trials=trials))
    config, outcomes = load_config(folder / "promotion.toml"), []
    with GpProcess() as gp:
        gp.start()
        year = load_flights().sample(flights, random_state=0)
        for month in range(1, 13):
            rows = year[year["departure"].dt.month == month]
            rows = rows.assign(late=1 - rows["late"]) if month == SPOILED else rows
            rows.to_parquet(folder / "landing" / f"{month:02}.parquet", index=False)
            if month >= FIRST_ROUND:
                result = Machine(config, runner=Runner(fit_kernel=gp.fit)).promote()
                display.show_month(calendar.month_name[month], result)
                outcomes.append(str(result.outcome))
    return outcomes


def main() -> None:
    with reporting(as_json=False):
        shutil.rmtree(FOLDER, ignore_errors=True)
        print("A year of flights lands month by month. August's labels arrive flipped.")
        play(FOLDER, trials=40)
    print(f"See it in MLflow: .venv/bin/promotion ui --config {FOLDER / 'promotion.toml'}")


if __name__ == "__main__":
    typer.run(main)
