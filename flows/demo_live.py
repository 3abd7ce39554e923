"""The live demo: the demo's flights go through a real gateway until a candidate is promoted."""

import json
import os
import random
import secrets
import shutil
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import httpx
import typer

from promotion.config import Config, load_config
from promotion.errors import PromotionError

from . import demo, display
from .reporting import reporting

if TYPE_CHECKING:
    from promotion.rounds.status import Result

FOLDER = Path(".promotion/demo-live")
# A minute stands in for weeks here, so labels take seconds and there are no days to compare.
CONFIG = """\
name = "flight-delay"
task = "binary"
label = "late"
tracking_uri = "sqlite:///mlflow.db"

[data]
train = "history.parquet"
time = "departure"

[search]
trials = {trials}

[online]
traffic = "live"
events = "sqlite:///events.db"
label_window = "3s"
min_days = 0
"""
FLIGHTS_PER_CALL, CALLS_PER_LOOK, SECONDS_PER_CALL = 40, 10, 0.05


def prepare(folder: Path, trials: int) -> Config:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "promotion.toml").write_text(CONFIG.format(trials=trials))
    demo.prepare(config := load_config(folder / "promotion.toml"))
    return config


@contextmanager
def gateway(config: Config) -> Iterator[httpx.Client]:
    """Run `promotion serve`, and yield a client of it that raises on any failed request."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("promotion"), "serve", f"--config={config.path}"]
    token = secrets.token_urlsafe()
    client = httpx.Client(
        base_url=f"http://127.0.0.1:{port}",
        headers={"Authorization": f"Bearer {token}"},
        event_hooks={"response": [httpx.Response.raise_for_status]},
        trust_env=False,
        timeout=60,
    )
    server = subprocess.Popen(
        [*map(str, command), f"--port={port}"], env=os.environ | {"PROMOTION_TOKEN": token}
    )
    try:
        while not _is_up(client):
            if server.poll() is not None:
                raise PromotionError("the gateway did not start")
            time.sleep(0.1)
        yield client
    finally:
        client.close()
        server.terminate()
        server.wait()


def drive(config: Config, client: httpx.Client, show: Callable[[int, Result], None]) -> Result:
    """Send flights and their labels until the round ends and the gateway has followed it."""
    import pandas as pd

    from promotion.rounds.machine import Machine

    flights = pd.read_parquet(config.path.with_name("traffic.parquet")).drop(columns="departure")
    labels, rng = flights.pop("late").tolist(), random.Random(0)
    unlabelled: deque[list[dict[str, Any]]] = deque()
    for call, start in enumerate(range(0, len(flights), FLIGHTS_PER_CALL), 1):
        rows = flights[start : start + FLIGHTS_PER_CALL].to_json(orient="split", index=False)
        answer = client.post("/invocations", json={"dataframe_split": json.loads(rows)}).json()
        pairs = zip(answer["request_ids"], labels[start:], strict=False)
        unlabelled.append([{"request_id": id, "label": label} for id, label in pairs])
        if len(unlabelled) > 5:  # labels come late, out of order, and some of them twice
            records = unlabelled.popleft() + rng.choice(unlabelled)[:5]
            client.post("/feedback", json=rng.sample(records, len(records)))
        time.sleep(SECONDS_PER_CALL)
        if call % CALLS_PER_LOOK == 0:
            show(start + FLIGHTS_PER_CALL, result := Machine(config).monitor())
            following = client.get("/health").json()["production"] == result.production
            if result.outcome not in ("waiting", "promoted"):
                raise PromotionError(f"the round promoted nothing: {result.reason}")
            if result.outcome == "promoted" and following:
                return result
    raise PromotionError("the flights ran out before the round ended")


def _is_up(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return client.get("/ping").is_success
    return False


def main() -> None:
    said: set[str] = set()

    def show(flights: int, result: Result) -> None:
        if result.reason not in said:
            said.add(result.reason)
            print(f"{flights:>6,} flights  {result.stage or result.outcome}: {result.reason}")

    with reporting(as_json=False):
        from .runner import promote

        shutil.rmtree(FOLDER, ignore_errors=True)
        config = prepare(FOLDER, trials=30)
        with gateway(config) as client:
            with display.progress_bars() as progress:
                promote(config, progress=progress)
            result = drive(config, client, show)
    display.show_result(result)
    print("The gateway switched to it without a restart, and no request failed.")


if __name__ == "__main__":
    typer.run(main)
