"""The evidence so far, as sums to which each batch of requests is added once."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from promotion.arrays import Floats, Ints, Mask, ratio, sums_by
from promotion.online.alexp_policy import AlexpSums
from promotion.online.blocks import Blocks, Kind
from promotion.online.bounds import Observations, Tally
from promotion.online.centres import Centres, running_mean
from promotion.online.clicks import Lists
from promotion.online.estimators import Draws, PerRequest, Responses, leverage, paired, shared
from promotion.online.rewards import Feedback, Reward

# A canary's weights shrink its observations, so it can afford larger bets.
CANARY_SCALE = 0.35


@dataclass(frozen=True)
class Batch:
    """Requests whose outcomes are final, in request order; with `units`, whole units.

    `blocks` numbers each request's day or slice, and `units` its unit by first appearance, both
    from 0. A unit's requests all have the same draw. `segments` has a row for each column that
    traffic is segmented by, and numbers the segments across all of them. `inferred` has a row of
    block numbers for each inferred time or id. `weights` are at most 1. Where callers say which
    items were clicked, `lists` are read in place of `responses`.
    """

    responses: Responses
    blocks: Ints
    labelled: Mask
    units: Ints | None = None
    draws: Draws | None = None
    segments: Ints | None = None
    inferred: Ints | None = None
    weights: Floats | None = None
    lists: Lists | None = None

    @property
    def observation_of(self) -> Ints:
        """The observation that each request belongs to: its unit, or else itself."""
        return np.arange(len(self.blocks)) if self.units is None else self.units

    def __getitem__(self, requests: Ints | slice) -> Batch:
        """Those requests, without their draws. They must make up consecutive, whole units."""
        units = None if self.units is None else self.units[requests] - self.units[requests].min()
        optional = self.segments, self.inferred, self.weights
        rest: list[Any] = [None if array is None else array[..., requests] for array in optional]
        parts = self.responses[requests], self.blocks[requests], self.labelled[requests]
        return Batch(*parts, units, None, *rest)

    def parts(self, size: int) -> Iterator[Batch]:
        """Consecutive batches of `size` whole units."""
        if self.units is None:
            return (self[start : start + size] for start in range(0, len(self.blocks), size))
        order = np.argsort(self.units, kind="stable")
        cuts = np.searchsorted(self.units[order], np.arange(size, self.units.max() + 1, size))
        return (self[requests] for requests in np.split(order, cuts))


@dataclass(frozen=True)
class Ledger:
    """A stage's evidence so far.

    A `paired` ledger compares all models on each label. Any other reads served rewards only.

    `coverage` tallies how much more often an arm's requests get a label than the baseline's.
    `closed` and `labelled` count observations. `earned` adds up their served rewards, each
    weighted by its `leverage`. `baseline` adds up the baseline's own rewards, and their weights.
    `clicked` counts the clicks at each position.
    """

    paired: bool
    tally: Tally
    coverage: Tally
    blocks: Blocks
    per_request: PerRequest
    closed: int = 0
    labelled: int = 0
    earned: float = 0.0
    leverage: float = 0.0
    segments: tuple[Tally, ...] = ()
    alexp: AlexpSums | None = None  # kept only under that policy
    inferred: tuple[Blocks, ...] = ()
    baseline: tuple[float, float] = (0.0, 0.0)
    centres: Centres = field(default_factory=Centres)
    clicked: tuple[float, ...] = ()

    @classmethod
    def empty(cls, arms: int, reward: Reward, paired: bool, policy: str = "elimination") -> Self:
        canary = Tally.empty(arms, reward.scale * CANARY_SCALE)
        return cls(
            paired,
            reward.paired_tally(arms) if paired else canary,
            Tally.empty(arms, 1.0),
            Blocks.empty(arms),
            PerRequest(np.zeros((5, 2, arms))),
            alexp=AlexpSums.empty(arms + 1) if policy == "alexp" else None,
        )

    def inferring(self, columns: Mapping[str, Kind]) -> Self:
        """This ledger, made to keep totals by each of these columns too."""
        arms = len(self.tally.count)
        return replace(self, inferred=tuple(Blocks.empty(arms, k, c) for c, k in columns.items()))

    def plus(self, batch: Batch, reward: Reward) -> Self:
        units = batch.observation_of
        counts = _sums(units, batch.labelled)
        # Each request's share of its unit, so that a unit counts once.
        shares = ratio(batch.labelled * 1.0, counts[units])
        if self.paired or batch.draws is None:
            weights = shares if batch.weights is None else shares * batch.weights
            ledger = self._with_baseline(batch.responses.rewards[0], weights)
            requests = paired(batch.responses)
        elif batch.lists:
            ledger, requests = self._clicked(batch.lists, batch.draws)
        else:
            ledger, requests = self._served(batch, batch.draws, units, counts, shares, reward)
        if batch.weights is not None:
            requests = _weighted(requests, batch.weights)
        requests = replace(requests, weights=requests.weights * shares)
        if batch.draws is not None and not isinstance(reward, Feedback):
            ledger = ledger._with_coverage(batch, batch.draws, units)

        seen, per_request = requests, self.per_request
        if batch.units is not None:
            weights = sums_by(units, requests.weights)
            ranges = requests.values, requests.low, requests.high
            values, low, high = (
                ratio(sums_by(units, requests.weighted(a)), weights) for a in ranges
            )
            seen = Observations(values, low, high, weights)
            per_request += self._per_request(batch, units, counts, requests, seen)

        inferred = () if batch.inferred is None else zip(self.inferred, batch.inferred, strict=True)
        return replace(
            ledger,
            tally=self.tally.plus(seen),
            # A unit is spread over the days on which it was seen, so each day's luck stays its own.
            blocks=self.blocks.plus(batch.blocks, requests),
            inferred=tuple(blocks.plus(numbers, requests) for blocks, numbers in inferred),
            per_request=per_request,
            segments=self._segments(batch, units, seen),
            closed=self.closed + len(counts),
            labelled=self.labelled + int((counts > 0).sum()),
        )

    def _served(
        self,
        batch: Batch,
        draws: Draws,
        units: Ints,
        counts: Floats,
        shares: Floats,
        reward: Reward,
    ) -> tuple[Self, Observations]:
        responses, rewards = batch.responses, _served_rewards(batch, draws)
        if batch.units is not None:
            if isinstance(reward, Feedback):
                # Rescaled so that their mean is the unit's capped total.
                totals = _sums(units, rewards)
                excess = totals - totals.clip(reward.lowest, reward.highest)
                rewards = rewards * counts[units] - excess[units]
            # What a unit does next depends on all it was served before, so nothing is shared.
            responses = responses.unshared(rewards)
        earned = _sums(units, rewards * shares)
        say = _sums(units, leverage(responses, draws) * shares)
        first = _first_requests(units)
        production = (draws.served[first] == 0) & (counts > 0)
        ledger = self._with_baseline(earned, production * 1.0)
        earned = say * np.nan_to_num(earned)
        overall = running_mean(earned, say, self.earned, self.leverage)
        # Of a unit's requests, only the first is sure not to depend on its draw.
        centres, centre = self.centres.following(responses.hints[0, first], earned, say, overall)
        alexp = self.alexp and self.alexp.plus(
            responses.alike(), draws.served, np.nan_to_num(rewards), shares
        )
        ledger = replace(
            ledger,
            earned=self.earned + float(earned.sum()),
            leverage=self.leverage + float(say.sum()),
            alexp=alexp,
            centres=centres,
        )
        return ledger, shared(responses, draws, centre[units])

    def _clicked(self, lists: Lists, draws: Draws) -> tuple[Self, Observations]:
        clicks, ones = lists.clicks.T, np.ones(len(draws.served))
        totals = np.pad(self.clicked, (0, max(len(clicks) - len(self.clicked), 0)))
        centre = [
            running_mean(c, ones, t, self.closed) for c, t in zip(clicks, totals, strict=False)
        ]
        totals[: len(clicks)] += clicks.sum(axis=1)
        return replace(self, clicked=tuple(totals)), lists.observed(draws, np.transpose(centre))

    def _with_baseline(self, rewards: Floats, weights: Floats) -> Self:
        total, weight = self.baseline
        total += float(np.where(weights > 0, rewards, 0.0) @ weights)
        return replace(self, baseline=(total, weight + float(weights.sum())))

    def _segments(self, batch: Batch, units: Ints, seen: Observations) -> tuple[Tally, ...]:
        """A unit belongs to the segments of its first request, which no arm has influenced."""
        if batch.segments is None:
            return self.segments
        tally, tallies = self.tally, list(self.segments)
        empty = Tally.empty(len(seen.values), tally.scale, tally.unseen, tally.vetted)
        tallies += [empty] * (int(batch.segments.max()) + 1 - len(tallies))
        for column in batch.segments[:, _first_requests(units)]:
            for segment in np.unique(column):
                tallies[segment] = tallies[segment].plus(seen[np.flatnonzero(column == segment)])
        return tuple(tallies)

    def _with_coverage(self, batch: Batch, draws: Draws, units: Ints) -> Self:
        first = _first_requests(units)
        covered = _sums(units, batch.labelled) / np.bincount(units)
        whether = batch.responses[first].unshared(covered)
        whether = replace(
            whether, least=np.zeros_like(whether.least), most=np.ones_like(whether.most)
        )
        centre = running_mean(covered, covered >= 0, self.labelled, self.closed)
        seen = shared(whether, Draws(draws.served[first], draws.chances[:, first]), centre)
        return replace(self, coverage=self.coverage.plus(seen))

    def _per_request(
        self, batch: Batch, units: Ints, counts: Floats, requests: Observations, seen: Observations
    ) -> PerRequest:
        if self.paired or batch.draws is None:
            sizes = np.array([1.0, 0.0])[:, None, None] * requests.weights * counts[units]
            return PerRequest.of(requests.values * sizes, sizes, units)
        chances = batch.draws.chances
        drawn = ratio((np.arange(len(chances))[:, None] == batch.draws.served) * 1.0, chances)
        weights = seen.weights[:, units] * batch.labelled
        sizes = np.array([drawn[1:] * weights, drawn[0] * weights])
        return PerRequest.of(sizes * _served_rewards(batch, batch.draws), sizes, units)


def _weighted(requests: Observations, weights: Floats) -> Observations:
    """A weight may depend on the label, so the range known beforehand is that of weight 1."""
    low, high = ratio(requests.low, weights), ratio(requests.high, weights)
    return Observations(requests.values, low, high, requests.weights * weights)


def _sums(units: Ints, values: Floats | Mask) -> Floats:
    return np.asarray(np.bincount(units, values))


def _first_requests(units: Ints) -> Ints:
    return np.unique(units, return_index=True)[1]


def _served_rewards(batch: Batch, draws: Draws) -> Floats:
    rewards = batch.responses.rewards[draws.served, np.arange(len(draws.served))]
    return np.where(batch.labelled, rewards, 0.0)
