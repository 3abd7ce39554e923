"""How a canary shares out traffic, and its rehearsal: Algorithm 2 on recorded requests.

The rehearsal is the simulation of the paper's Appendix G.3, except that each request is used
once. A resampled request would narrow the bounds without being new evidence.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from promotion.arrays import Floats, Ints, Mask
from promotion.online.blocks import Kind
from promotion.online.bounds import Interval
from promotion.online.elimination import among, eliminate
from promotion.online.estimators import Draws
from promotion.online.gate import Snapshot
from promotion.online.ledger import Batch, Ledger
from promotion.online.rewards import Reward

# The part of the arms' traffic that is spread evenly, as a floor under each.
FLOOR = 0.5
# The part of the rest that goes to the leader. The lead changes hands often, and every arm's
# evidence is less precise when its share jumps about.
LEAN = 0.5
REHEARSAL_EXPOSURE = 0.5


@dataclass(frozen=True)
class Rehearsal:
    """A canary played on recorded traffic: its evidence, and who was served and left active."""

    ledger: Ledger
    served: Ints
    active: Mask
    trace: tuple[Snapshot, ...]
    shares: Floats


def allocate(weights: Floats, active: Mask, exposure: float) -> Floats:
    """Serving probabilities, the baseline's first: a floor for each arm, the rest by `weights`."""
    shares = FLOOR * active / active.sum() + (1 - FLOOR) * weights
    return np.concatenate([[1 - exposure], exposure * shares])


def favour(ledger: Ledger | None, leader: int, active: Mask, lean: float = LEAN) -> Floats:
    """Weights that lean to Algorithm 2's leader, or under the ALExp policy, its own."""
    if ledger and ledger.alexp:
        return ledger.alexp.weights(active)
    return np.asarray(
        lean * (np.arange(len(active)) == leader) + (1 - lean) * active / active.sum()
    )


def rehearse(
    batches: Iterable[Batch],
    reward: Reward,
    entrants: Mask,
    alpha: float,
    threshold: float,
    seed: int,
    policy: str = "elimination",
    inferred: Mapping[str, Kind] | None = None,
) -> Rehearsal:
    """Replay `batches` in order, among the `entrants`. `alpha` is each arm's own level."""
    ledger = Ledger.empty(len(entrants), reward, False, policy).inferring(inferred or {})
    replay = _Replay(ledger, reward, entrants, alpha, seed)
    active = eliminate(replay, map(replay.batches.append, batches), threshold).active
    return Rehearsal(
        replay.ledger, replay.served[1:], active, tuple(replay.trace), np.array(replay.shares)
    )


class _Replay:
    """Bounds for Algorithm 2, where one draw serves one batch of requests or units."""

    def __init__(
        self, ledger: Ledger, reward: Reward, entrants: Mask, alpha: float, seed: int
    ) -> None:
        self.ledger = ledger
        self.served = np.zeros(len(entrants) + 1, dtype=np.int64)
        self.trace: list[Snapshot] = []
        self.shares: list[Floats] = []
        self.batches: deque[Batch] = deque()
        self._reward, self._entrants, self._alpha = reward, entrants, alpha
        # A stream of its own: simulated traffic may well have been drawn from this very seed.
        self._rng = np.random.default_rng([seed, *b"canary"])

    def draw(self, arm: int, active: Mask) -> None:
        batch = self.batches.popleft()
        chances = allocate(favour(self.ledger, arm, active), active, REHEARSAL_EXPOSURE)
        units = batch.observation_of
        served = self._rng.choice(np.arange(len(chances)), int(units[-1]) + 1, p=chances)[units]
        draws = Draws(served, np.broadcast_to(chances[:, None], (len(chances), len(served))))
        self.ledger = self.ledger.plus(replace(batch, draws=draws), self._reward)
        self.served += np.bincount(served, minlength=len(chances))
        self.shares.append(chances)
        self.trace.append(Snapshot.of(self.ledger.tally, self._alpha))

    def interval(self) -> Interval:
        tally = self.ledger.tally  # an arm that has given NaN would lead for ever
        return among(tally.interval(self._alpha), self._entrants & np.isfinite(tally.total))
