"""Live rounds on a simulated clock: the router's own dispatch, event store, looks and steering.

Only the models and the registry are stood in for. Model k's prediction is the column `m<k>`.
"""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from scipy.special import expit

from promotion.config import DAY, Config
from promotion.events.store import EventStore
from promotion.lifecycle.phases import Action
from promotion.lifecycle.records import Candidate, Opened, Staged, Terms
from promotion.lifecycle.state import Round
from promotion.models.features import Features
from promotion.models.scorers import Scorer
from promotion.rounds import routings
from promotion.rounds.policy import look_and_steer
from promotion.serving import experiment as experiments
from promotion.serving.dispatch import Dispatcher
from promotion.serving.experiment import Experiment
from promotion.serving.following import Routes

START = 20_000 * DAY
CLICKS = {"reward": "feedback", "decision": {"threshold": 0.5}}


@dataclass(frozen=True)
class Column(Scorer):
    name: str

    def predict(self, features):
        return features.rows[self.name].to_numpy()


@dataclass(frozen=True)
class Scenario:
    """`day(rng, number, arms)` gives a day's requests.

    `respond(rng, frame, predictions, served)` gives each request's feedback and its delay in
    days, NaN for none. `served` is the model that answered.
    """

    day: Callable
    respond: Callable
    online: dict = field(default_factory=dict)
    unit: str | None = None
    arms: int = 8
    repeating: dict = field(default_factory=dict)


class Simulation:
    def __init__(self, scenario, seed):
        self.folder = tempfile.TemporaryDirectory()
        online = {
            "traffic": "live",
            "min_days": 0,
            "max_days": 6,
            "label_window": "1d",
            "ramp_after": 15,
        }
        online |= {
            "events": f"sqlite:///{self.folder.name}/events.db",
            "watch_days": 4,
            **scenario.online,
        }
        data = {"train": "unused", "unit": scenario.unit}
        self.config = Config.model_validate(
            {"name": "m", "task": "binary", "data": data, "online": online}
        )
        self.scenario, self.seed, self.now = scenario, seed, START
        self.events = EventStore(self.config)
        self.dispatcher = Dispatcher(self.config, self.events, lambda: self.now)
        self.rng = np.random.default_rng(seed)
        self.sent = 0

    def __enter__(self):
        # The wait for the store is in real seconds. One slow write would otherwise start a
        # back-off that lasts for weeks of simulated time.
        self.patience, experiments.PATIENCE = experiments.PATIENCE, 60
        return self

    def __exit__(self, *_):
        experiments.PATIENCE = self.patience
        self.dispatcher.close()
        self.events.close()
        self.folder.cleanup()

    def round(self, number, watch=False):
        """Every step of one round, with a look each day. With `watch`, on to the watch's end."""
        versions = tuple(map(str, range(self.scenario.arms + 1)))
        round, self.now = _staged(f"{self.seed}-{number}", versions), START
        terms = Terms(
            margin=0.0, classes=("0", "1"), label_range=(0, 1), repeating=self.scenario.repeating
        )
        routing = routings.first(round, terms, self.events.id, self.config, START)
        steps, running = [], {}
        while routing:
            scorers = [Column(f"m{version}") for version in routing.versions]
            experiment = running.setdefault(routing.test, Experiment(routing, self.config, scorers))
            experiment.routing = routing
            self._serve(experiment, len(steps))
            self.now += DAY
            round = replace(round, routing=routing)
            steps.append(
                step := look_and_steer(self.events, round, self.config, self.now, save=True)
            )
            routing = step.routing if step.action is Action.CONTINUE else None
            if watch and step.action is Action.PROMOTE:
                routing = routings.watch(step.routing, self.config, step.winner, self.now)
        return steps

    def _serve(self, experiment, day):
        frame, routing = self.scenario.day(self.rng, day, self.scenario.arms), experiment.routing
        if frame is None or self.now > routing.until + self.config.horizon:
            return
        self.now += 60
        routes = Routes(
            routing.versions[routing.production],
            experiment.scorers[routing.production],
            (experiment,),
        )
        ids = [str(number) for number in range(self.sent, self.sent + len(frame))]
        self.sent += len(frame)
        predictions = self.dispatcher.serve(routes, Features(frame), ids).predictions
        self.dispatcher.recorder.flush()
        served = (frame.filter(regex=r"^m\d").to_numpy() == predictions[:, None]).argmax(axis=1)
        values, delays = np.broadcast_arrays(
            *self.scenario.respond(self.rng, frame, predictions, served)
        )
        for delay in np.unique(delays[~np.isnan(delays)]):
            pairs = [(ids[i], f"{values[i]:g}") for i in np.flatnonzero(delays == delay)]
            self.events.add_feedback(pairs, self.now + delay * DAY)
        self.now -= 60


def _staged(id, versions):
    opened = Opened(
        round=id,
        key=id,
        run_id="",
        alias="production",
        production="0",
        baseline="0",
        alpha=0.05,
        settings={},
        digests={},
        notes=(),
    )
    candidates = tuple(Candidate(version=v, trial=0, run_id="", offline=0.0) for v in versions[1:])
    return Round(
        opened,
        staged=Staged(
            round=id, metric="", search="", threshold=0.0, candidates=candidates, notes=()
        ),
    )


def requests(rows, base=lambda day: 0.0, errors=None, users=None):
    """Models that see each request's true log odds through noise, the same for all by default."""

    def day(rng, number, arms):
        odds = rng.normal(base(number), 1.5, rows)
        noise = np.array(errors(number) if errors else [1.0] * (arms + 1))
        seen = expit(odds[:, None] + noise * rng.normal(size=(rows, arms + 1)))
        frame = pd.DataFrame(seen).add_prefix("m").assign(y=rng.random(rows) < expit(odds))
        return frame.assign(user=users(rng, number, rows)) if users else frame

    return day


def clicks(rng, frame, predictions, served):
    """A click if the decision was right, and silence otherwise."""
    return 1.0, np.where((predictions >= 0.5) == frame["y"], 0.1, np.nan)


def labels(rng, frame, predictions, served):
    return frame["y"].to_numpy(float), 0.1


def good_news_first(rng, frame, predictions, served):
    """The challengers' successes are labelled at once, and everything else near the deadline."""
    return frame["y"].to_numpy(float), np.where(
        (served > 0) & ((predictions >= 0.5) == frame["y"]), 0.01, 0.99
    )


class HeavyUsers:
    """Half of all requests come from a handful of users, and the rest from passers-by."""

    def __call__(self, rng, day, rows):
        if day == 0:
            self.regulars = rng.integers(10**12, size=20)
        regulars = self.regulars[rng.zipf(1.6, rows) % 20]
        return np.where(rng.random(rows) < 0.5, regulars, rng.integers(10**12, size=rows))


def moody(rng, frame, predictions, served):
    """A user likes or dislikes an arm for good, whatever it answers."""
    liked = pd.util.hash_array(frame["user"].to_numpy() * 16 + served)
    return 1.0, np.where(liked % 2, 0.1, np.nan)


class Regulars:
    """Every request is from one of 150 users, whom each model always judges the same way."""

    def __call__(self, rng, day, arms):
        if day == 0:
            self.users = requests(150)(rng, day, arms).assign(user=range(150))
        return self.users.sample(300, replace=True, random_state=rng)


def lucky_days(rng, day, arms):
    """Every model has good and bad days, and none has more of them."""
    return requests(150, errors=lambda day: rng.lognormal(0, 0.7, arms + 1))(rng, day, arms)


def over_predicting(rng, day, arms):
    odds = rng.normal(0, 1.2, 2000)
    seen = expit(odds[:, None] + np.append(0, np.linspace(0.3, 0.4, arms)))
    return pd.DataFrame(seen).add_prefix("m").assign(y=rng.random(2000) < expit(odds))


def slow_negatives(rng, frame, predictions, served):
    """Half of the negatives are known only after the window has closed."""
    late = ~frame["y"] & (rng.random(len(frame)) < 0.5)
    return frame["y"].to_numpy(float), np.where(late, 1.5, 0.1)


def until(day, stop, resume=np.inf):
    """Those days' requests, with none from day `stop` until day `resume`."""
    return lambda rng, number, arms: None if stop <= number < resume else day(rng, number, arms)


SHADOW = {"stages": ["shadow"], "watch_days": 0}
# Luck makes some arms really better, and others really worse, on the requests that were seen. So
# the bound alone would promote, and a guardrail that pulls an arm is right to.
LUCKY = {
    "daily luck": Scenario(lucky_days, labels, SHADOW | {"min_days": 7, "max_days": 8}),
    "regular users, unit unset": Scenario(Regulars(), labels, SHADOW, repeating={"user": "ids"}),
}
NULL = {
    "adaptive allocation": Scenario(requests(400), clicks, CLICKS),
    "ALExp": Scenario(requests(400), clicks, CLICKS | {"policy": "alexp"}),
    "ramping under drift": Scenario(
        requests(400, base=lambda day: 0.8 * day - 1),
        lambda rng, f, *_: (1.0, np.where(f["y"], 0.1, np.nan)),
        {"reward": "feedback"},
    ),
    "arm-dependent label delay": Scenario(
        requests(400), good_news_first, {"reward": "accuracy", "stages": ["canary"]}
    ),
    "heavy repeat users": Scenario(
        requests(400, users=HeavyUsers()), moody, CLICKS | {"reward_range": [0, 5]}, unit="user"
    ),
}
# The first candidate is better, so these run through shadow, canary and watch.
HEALTHY = {
    "labels": Scenario(requests(300, errors=lambda day: [2.5, 0.3] + [2.5] * 7), labels),
    "clicks": Scenario(requests(500, errors=lambda day: [30, 0.3] + [30] * 7), clicks, CLICKS),
}
GUARDRAILS = ("harmful", "mismatch", "another rate", "failed on")


def outcomes(scenario, rounds, seed):
    """The shares of rounds that promoted, and in which any guardrail pulled any arm."""
    promoted = alarmed = 0
    with Simulation(scenario, seed) as simulation:
        for number in range(rounds):
            steps = simulation.round(number, watch=True)
            promoted += any(step.action is Action.PROMOTE and not step.held for step in steps)
            reasons = " ".join(reason for step in steps for reason in step.routing.pulled.values())
            alarmed += any(words in reasons for words in GUARDRAILS)
    return promoted / rounds, alarmed / rounds
