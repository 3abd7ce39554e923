"""The gate's conditions, one by one, as a reviewer would tick them off."""

from collections.abc import Iterator
from dataclasses import dataclass

from promotion.errors import quoted
from promotion.lifecycle.records import Candidate
from promotion.lifecycle.state import Round
from promotion.online.blocks import Blocks, lately
from promotion.online.gate import Evidence, Rules, is_recent, is_steady, proven_worse
from promotion.report.markdown import number
from promotion.report.story import baseline_name


@dataclass(frozen=True)
class Condition:
    """A condition, whether it `passed`, and the figures. None is one that was not applied."""

    name: str
    passed: bool | None
    detail: str


def conditions(
    round: Round, candidate: Candidate, arm: int, evidence: Evidence, rules: Rules
) -> Iterator[Condition]:
    rolling = round.opened.rolling
    if rolling:
        broken = rolling.broken and f"{rolling.broken}."
        alerts = (finding.alert.message for finding in rolling.findings if finding.is_new)
        yield Condition("The new labels look sound", not broken, broken or " ".join(alerts))
    if round.needs_proof or candidate.challenger:
        yield from _proof(candidate, arm, evidence, rules)
    elif not (rolling and rolling.broken):
        yield Condition(
            f"It is not proven worse than {baseline_name(round)}",
            not proven_worse(evidence, rules)[arm],
            f"{_bounds(candidate)} A refresh, or a first model, needs no more than this.",
        )
    yield Condition(
        "No safeguard or guardrail objects",
        not candidate.objection,
        f"It {candidate.objection}." if candidate.objection else "",
    )
    if round.proven:
        review = round.review
        passed = (review.approved if review else False) if round.ended else None
        detail = f"{review.by}: {review.why}".rstrip(": ") if review else "Nobody has answered."
        yield Condition("A person approves", passed, detail)


def _proof(c: Candidate, arm: int, evidence: Evidence, rules: Rules) -> Iterator[Condition]:
    yield Condition(
        "Its lead is too large to be luck",
        c.lower is not None and c.lower > rules.margin,
        f"{_bounds(c)} The lower bound must be above {rules.margin:g}.",
    )
    if not rules.min_blocks:
        yield Condition("Its lead is steady over time", None, "min_days = 0 waives this.")
    for blocks in (evidence.blocks, *evidence.inferred):
        if rules.min_blocks or not blocks.in_time:
            yield from _across(blocks, arm, evidence, rules)
    if doubt := evidence.doubt(arm):
        yield Condition("Its evidence is not in doubt", False, f"But {doubt}.")


def _across(blocks: Blocks, arm: int, evidence: Evidence, rules: Rules) -> Iterator[Condition]:
    steady = bool(is_steady(blocks, evidence.tally, rules)[arm])
    if not blocks.in_time:
        yield Condition(
            f"Its lead holds when each {quoted([blocks.column])} counts once", steady, ""
        )
        return
    count, ahead = int(blocks.count[arm]), int((blocks.excess(rules.margin)[arm] > 0).sum())
    noun: str = "equal parts of the traffic" if blocks.kind == "slices" else blocks.kind
    noun += f" of {quoted([blocks.column])}" if blocks.column else ""
    fewest = max(rules.min_blocks, 2)
    yield Condition(
        "The traffic is long enough",
        count >= fewest,
        f"It covers {count} {noun}, and needs {fewest}.",
    )
    if count >= fewest:
        yield Condition("Its lead is steady over time", steady, f"Ahead in {ahead} of {count}.")
        recent = bool(is_recent(blocks, rules)[arm])
        yield Condition("It still leads at the end", recent, f"Over the last {lately(blocks)}.")


def _bounds(c: Candidate) -> str:
    if c.lower is None or c.upper is None:
        return "There is no evidence yet."
    return f"Its advantage lies between {number(c.lower)} and {number(c.upper)}."
