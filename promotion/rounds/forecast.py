"""`promotion plan`: what a rate of traffic can prove, forecast from validation predictions."""

from concurrent.futures import ThreadPoolExecutor
from math import ceil, isfinite

import numpy as np

from promotion.arrays import Floats, sums_by
from promotion.config import DAY, Config, direction
from promotion.data.dataset import Dataset
from promotion.errors import InputError, PromotionError
from promotion.events.source import sources_of
from promotion.lifecycle.frozen_model import Record
from promotion.models import packaged
from promotion.models.tasks import by_class, label_reward
from promotion.online import rewards
from promotion.online.estimators import Responses, paired
from promotion.online.forecast import Forecast
from promotion.online.rewards import Gaps
from promotion.registry.store import Store
from promotion.registry.versions import Versions
from promotion.rounds.inputs import Inputs, load_inputs
from promotion.rounds.workshop import Workshop

TRIALS = 4
SAMPLE = 20_000
MOST_ARMS = 128


class Outlook(Record):
    """What `promotion plan` reports.

    Counts are of units when the config has them, else of requests. None means never.
    """

    reward: str
    stage: str
    counting: str
    rate: float
    detectable_gain: float | None
    gain: float | None
    requests: int | None
    days: float | None
    arms: int
    notes: tuple[str, ...]


def forecast(config: Config, rate: float | None, gain: float | None) -> Outlook:
    """Forecast a proof of `gain`, or else of a quick candidate's, at `rate` requests a day."""
    store, online = Store.of(config), config.online
    Versions(store).require_alias(config.alias)
    if not (config.search.trials and config.data.train):
        raise InputError("a plan trains a few trials, so it needs data.train and search.trials")
    inputs = load_inputs(config, sources_of(config, with_traffic=bool(online.baseline)), store)
    shop = inputs.workshop
    assert shop
    baseline = Versions(store).production(config.alias).version
    if baseline is None:
        Versions(store).refuse_other_aliases(config.alias)
    notes = (
        [] if baseline else ["Nothing is in production, so the baseline is the constant predictor."]
    )
    if rate is None:
        rate = _rate_of_history(shop.dataset)
        notes.append(
            f"The rate is {'taken from history' if rate else 'assumed'}; pass --rate to set it."
        )
        rate = rate or 10_000.0

    reward, name = inputs.reward, config.reward
    if isinstance(reward, rewards.Feedback):
        notes.append("History has no feedback, so its labels stand in.")
        flags = isinstance(reward.decision, rewards.Accuracy) and config.task != "regression"
        reward = (
            reward.decision
            if flags and reward.decision
            else label_reward(config, inputs.dataset.label_range, inputs.dataset.all_classes)
        )
        name = "accuracy" if flags else config.label_reward
    predictions = np.stack(
        [inputs.baseline(baseline).sample, _candidate(shop, direction(config.metric))]
    )
    vetted = len(inputs.dataset.history_labels) * inputs.dataset.traffic.observations
    if reward.needs_gaps:
        reward = reward.knowing(Gaps.of([predictions], vetted // inputs.dataset.traffic.rows))
    responses = _observations(
        Responses.of(reward, predictions, inputs.dataset.truth(inputs.dataset.sample)), inputs
    )
    if config.reward == "feedback" and not online.decision:
        responses = responses.unshared(responses.rewards)

    exposure = online.ramp[-1] if config.proving_stage == "canary" else None
    outlook = Forecast(responses, reward, online.alpha, online.margin, exposure)
    arms, capacity = config.search.candidates, rate * online.max_days
    detectable = outlook.detectable(capacity, arms)
    if gain is None:
        seen = float(paired(responses).values.mean())
        gain = seen if seen > online.margin else detectable
        origin = (
            "a quick candidate's on validation"
            if seen > online.margin
            else "the smallest detectable"
        )
        notes.append(f"The gain is {origin}; pass --gain to set it.")
    needed = outlook.needed(gain, arms) if isfinite(gain) else np.inf
    wait = (online.label_window + config.horizon) / DAY if config.live else 0.0
    return Outlook(
        reward=name,
        stage=config.proving_stage,
        counting="units" if config.data.unit else "requests",
        rate=rate,
        detectable_gain=detectable if isfinite(detectable) else None,
        gain=gain if isfinite(gain) else None,
        requests=ceil(needed) if isfinite(needed) else None,
        days=max(needed / rate, online.min_days) + wait if isfinite(needed) else None,
        arms=outlook.resolvable(gain, capacity, MOST_ARMS) if isfinite(gain) else 0,
        notes=tuple(notes),
    )


def _candidate(shop: Workshop, sign: int) -> Floats:
    """The best of a few trials, which are not logged, on validation."""
    points = np.random.default_rng(0).uniform(0.25, 0.75, (TRIALS, len(shop.space.axes)))
    with ThreadPoolExecutor(shop.workers) as pool:
        fits = list(pool.map(shop.trainer.fit, map(shop.space.decode, points)))
    if all(fit.error for fit in fits):
        raise PromotionError(f"no trial could be trained: {fits[0].error}")
    model = packaged.load(
        max((f for f in fits if not f.error), key=lambda f: sign * f.offline).model
    )
    return by_class(
        model.score(model.encoder.pack(shop.dataset.sample.features)),
        shop.dataset.all_classes,
    )


def _observations(responses: Responses, inputs: Inputs) -> Responses:
    if (units := inputs.dataset.units(inputs.dataset.sample)) is not None:
        means = Responses(
            *(sums_by(units, a) / np.bincount(units) for a in vars(responses).values())
        )
        responses = means.unshared(means.rewards)
    return responses[:: ceil(len(responses) / SAMPLE)]


def _rate_of_history(dataset: Dataset) -> float | None:
    rows = dataset.train
    if not (rows.times and rows.times.dated):
        return None
    count = len(rows.starts) if rows.units is None else rows.units.nunique()
    return float(count / (np.ptp(rows.times.values // DAY) + 1))
