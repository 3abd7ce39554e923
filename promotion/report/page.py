"""One self-contained HTML page that shows what a round decided, why, and what became of it."""

import hashlib
import json
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from mlflow.entities import Metric, Run

from promotion.config import shown_as
from promotion.lifecycle.assessment import Assessment
from promotion.lifecycle.records import Candidate
from promotion.lifecycle.state import Round
from promotion.online.findings import findings
from promotion.online.gate import Evidence, Rules, closest, decide
from promotion.registry import evidence as stored
from promotion.registry.runs import MANIFEST, Runs, flatten
from promotion.registry.store import Store
from promotion.report import advice, markdown, story
from promotion.report.conditions import conditions
from promotion.report.descriptions import REPORT
from promotion.report.story import Story

# Drawing takes most of a report's time, and what becomes of a round changes no chart.
CHARTS = "charts.json"
MOST_FEATURES, MOST_PARTS = 8, 20
BLOCKS = {"slices": "part of the traffic", "periods": "period"}
VERDICTS = {
    "proven": "it passed every test, but the round has not promoted it",
    "refitted": "it won, and its recipe was trained again on all rows, as another version",
    "held": "it would have won, but its evidence is in doubt",
    "outranked": "another candidate did better",
    "unproven": "the evidence is too thin to tell",
    "unsteady": "its lead comes and goes, or the traffic is too short",
    "faded": "it had lost its lead by the end",
    "worse": "it is proven to fall short",
    "blocked": "a safeguard or guardrail ruled it out",
    "untested": "the new rows looked broken, so they say nothing of it",
}

TEMPLATES = Environment(
    loader=PackageLoader("promotion.report", ""), autoescape=True, undefined=StrictUndefined
)
TEMPLATES.filters |= {
    "number": markdown.number,
    "title": markdown.title,
    "capitalised": markdown.capitalised,
    "colour": markdown.colour,
    "gain": story.gain,
    "when": story.when,
    "count": "{:,}".format,
    "percent": lambda share, sign="": "" if share is None else f"{share:{sign}.1%}",
    "code": lambda text: Markup(re.sub("`(.*?)`", r"<code>\1</code>", str(escape(text)))),
}


@dataclass(frozen=True)
class SegmentRow:
    """The leading candidate's advantage in one segment."""

    name: str
    observations: int
    advantage: float
    lower: float
    upper: float


def write_report(store: Store, told: Story, round: Round, run: Run) -> None:
    runs, run_id = Runs(store), round.opened.run_id
    files = runs.read_all(run_id, [stored.FILE, stored.ASSESSMENT, MANIFEST, CHARTS])
    tested = stored.parse_evidence(files[stored.FILE]) if stored.FILE in files else None
    assessment = stored.parse_assessment(files.get(stored.ASSESSMENT))
    candidates = round.candidates
    if tested and not (round.ended or round.proven or round.routed[-1].routing.shadowed.proof):
        candidates = _so_far(round, tested[0], tested[1])
    arm = _subject(round, tested)

    basis = tested and files[stored.FILE], assessment, len(round.routed), arm, bool(round.ended)
    key = hashlib.sha256(repr(basis).encode()).hexdigest()
    if (charts := json.loads(files.get(CHARTS, b"{}"))).get("of") != key:
        from promotion.report.charts import charts_of  # slow to import

        trials = [*runs.trials(round.staged.search).values()] if round.staged else []
        drawn = charts_of(told, round, candidates, arm, tested, assessment, trials)
        recipes = {trial.run_id: trial.parameters for trial in trials}
        recipe = recipes.get(candidates[arm].run_id, {}) if candidates else {}
        charts = {"of": key, "drawn": drawn, "recipe": recipe}
        runs.write(run_id, CHARTS, json.dumps(charts).encode())
        if tested:
            _log_metrics(store, run, candidates, tested[0])

    best, parts = candidates[arm] if candidates else None, json.loads(files.get(MANIFEST, b"{}"))
    page = TEMPLATES.get_template("page.html").render(
        name=store.name,
        round=round,
        standing=told.of_round(round),
        scores=story.scores(best, round) if best else "",
        next_step=advice.next_step(round, told),
        how_to_answer=advice.how_to_answer(round) if round.proven and not round.ended else (),
        baseline=story.baseline_name(round),
        offline=shown_as(round.staged.metric) if round.staged else "",
        candidates=candidates,
        best=best,
        verdicts={v: text for v, text in VERDICTS.items() if v in {c.verdict for c in candidates}},
        rules=tested[1] if tested else None,
        conditions=[*conditions(round, best, arm, *tested)] if best and tested else [],
        charts=charts["drawn"],
        block=BLOCKS.get(tested[0].blocks.kind, "day") if tested else "",
        recipe=dict(sorted(charts["recipe"].items())),
        segments=_segments(*tested, arm) if tested else [],
        assessment=assessment,
        importances=_importances(assessment, best) if best else [],
        parts=parts.get("parts", [])[-MOST_PARTS:],
        all_parts=len(parts.get("parts", [])),
        settings=flatten(round.opened.settings),
    )
    runs.write(run_id, REPORT, page.encode())


def _subject(round: Round, tested: tuple[Evidence, Rules] | None) -> int:
    """The arm that was chosen, or else came closest."""
    if chosen := story.tested(round):
        return round.candidates.index(chosen)
    return closest(*tested, decide(*tested).verdicts) if tested else 0


def _so_far(round: Round, evidence: Evidence, rules: Rules) -> tuple[Candidate, ...]:
    """An open round's journal has no findings yet, but its evidence does."""
    pairs = zip(round.candidates, findings(evidence, rules, round.reward), strict=True)
    return tuple(candidate.but(**vars(found) | {"verdict": None}) for candidate, found in pairs)


def _segments(evidence: Evidence, rules: Rules, arm: int) -> list[SegmentRow]:
    rows = []
    for name, tally in zip(evidence.segment_names, evidence.segments, strict=False):
        level = rules.alpha / len(evidence.objections) / len(evidence.segment_names)
        lower, upper = tally.interval(level)
        if tally.count[arm]:
            rows.append(
                SegmentRow(name, int(tally.count[arm]), tally.mean[arm], lower[arm], upper[arm])
            )
    return sorted(rows, key=lambda row: row.upper)


def _importances(assessment: Assessment, best: Candidate) -> list[tuple[str, float, float]]:
    """The features whose share has changed most, with the baseline's and the candidate's."""
    if not (found := assessment.features) or not (new := found.candidates.get(best.version)):
        return []
    rows = [(n, found.baseline.get(n, 0.0), new.get(n, 0.0)) for n in found.baseline | new]
    return sorted(rows, key=lambda row: -abs(row[2] - row[1]))[:MOST_FEATURES]


def _log_metrics(store: Store, run: Run, candidates: Sequence[Candidate], seen: Evidence) -> None:
    """Metrics for MLflow's own charts, with observations as the step."""
    charted, now = run.data.metrics.get("observations", 0), int(time.time() * 1000)
    names = [re.sub(r"[^\w -]", "_", c.name, flags=re.ASCII)[:200] for c in candidates]
    metrics = [
        Metric(f"{what}/{name}", float(value), now, point.observations)
        for point in seen.trace
        if point.observations > charted
        for what, each in {
            "advantage": point.mean,
            "lower": point.lower,
            "upper": point.upper,
        }.items()
        for name, value in zip(names, each, strict=True)
        if np.isfinite(value)
    ]
    if metrics:
        metrics.append(Metric("observations", seen.trace[-1].observations, now, 0))
        store.client.log_batch(run.info.run_id, metrics, synchronous=True)
