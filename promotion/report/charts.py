"""Which charts a round's report has, and what each is drawn from."""

from collections.abc import Sequence
from datetime import UTC, datetime

import numpy as np

from promotion.config import shown_as
from promotion.lifecycle.assessment import Assessment
from promotion.lifecycle.records import Candidate
from promotion.lifecycle.state import Round
from promotion.online.gate import Evidence, Rules
from promotion.report import plots
from promotion.report.story import Story, baseline_name
from promotion.search.space import Trial

MOST_ROUNDS = 100


def charts_of(
    story: Story,
    round: Round,
    candidates: Sequence[Candidate],
    arm: int,
    tested: tuple[Evidence, Rules] | None,
    assessment: Assessment,
    trials: Sequence[Trial],
) -> dict[str, str]:
    """SVG by name. `arm` is the candidate that the report is about."""
    charts, searched = {}, [candidate for candidate in candidates if not candidate.challenger]
    evidence, margin = (tested[0], tested[1].margin) if tested else (None, 0.0)
    if evidence and evidence.blocks.count[arm] > 1:
        charts["days"] = plots.advantage_by_block(evidence.blocks, margin, arm)
    if evidence and evidence.trace:
        charts["advantage"] = plots.advantage_over_time(evidence.trace, margin, arm)
    if round.staged and any(c.advantage is not None for c in searched):
        charts["offline"] = plots.offline_against_online(searched, shown_as(round.staged.metric))
    if round.staged and trials:
        charts["search"] = plots.search(
            trials, searched, round.staged.metric, round.staged.threshold
        )
    if shares := _shares(round, evidence):
        charts["shares"] = shares
    if (seen := assessment.behaviour) and seen.calibration:
        own = next(n for n, c in enumerate(candidates) if c.version == seen.version)
        names = baseline_name(round), candidates[own].name
        charts["calibration"] = plots.calibration(seen.calibration, names, own)
    if round.opened.rolling and len(earlier := _rolling_so_far(story, round)) > 1:
        charts["lifetime"] = plots.lifetime(earlier, round.reward)
    return charts


def _rolling_so_far(story: Story, last: Round) -> list[Round]:
    """The rolling rounds up to this one that scored production, under the same reward."""
    rounds = story.rounds[: [round.id for round in story.rounds].index(last.id) + 1]
    alike = (r for r in rounds if r.opened.rolling and r.opened.baseline and r.candidates)
    scored = (r for r in alike if r.candidates[0].baseline_score is not None)
    return [round for round in scored if round.reward == last.reward][-MOST_ROUNDS:]


def _shares(round: Round, evidence: Evidence | None) -> str | None:
    routed = [entry for entry in round.routed if entry.routing.stage != "watch"]
    if any(entry.routing.stage == "canary" for entry in routed):
        end = round.decided.at if round.decided else round.ended or datetime.now(UTC)
        times = [*(entry.at for entry in routed), end]
        hours = np.array([(time - times[0]).total_seconds() / 3600 for time in times])
        shares = np.array([entry.routing.chances for entry in routed])
        return plots.traffic_shares(hours, shares, "Hours since the round went live")
    if evidence and evidence.shares is not None and len(evidence.shares):
        batches = np.arange(len(evidence.shares) + 1.0)
        return plots.traffic_shares(batches, evidence.shares, "Batch of the canary rehearsal")
    return None
