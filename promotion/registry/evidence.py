"""The evidence behind a verdict, stored with the round so that anyone can check it."""

from typing import Any

import numpy as np

from promotion.lifecycle import assessment
from promotion.lifecycle.assessment import Assessment
from promotion.lifecycle.frozen_model import Record
from promotion.lifecycle.records import stored_fields
from promotion.online.blocks import Blocks
from promotion.online.gate import Evidence, Rules
from promotion.registry.runs import Runs

FILE, ASSESSMENT = "evidence.json", "assessment.json"
FORMAT = 2


class Stored(Record, ser_json_inf_nan="constants", extra="forbid"):
    """The content of the file."""

    evidence: Evidence
    rules: Rules
    format: int = FORMAT


def save_evidence(runs: Runs, run_id: str, evidence: Evidence, rules: Rules) -> None:
    """Store evidence, unless its run was removed. The verdict is safe in the journal."""
    if runs.find(run_id):
        runs.write(run_id, FILE, Stored(evidence=evidence, rules=rules).model_dump_json().encode())


def load_evidence(runs: Runs, run_id: str) -> tuple[Evidence, Rules] | None:
    return parse_evidence(runs.read(run_id, FILE)) if runs.has(run_id, FILE) else None


def parse_evidence(content: bytes) -> tuple[Evidence, Rules]:
    fields = stored_fields(content, "a round's evidence", FORMAT)
    if fields["format"] == 1:
        fields["evidence"]["blocks"] = _as_totals(fields["evidence"].pop("block_means"))
    stored = Stored.model_validate(fields)
    return stored.evidence, stored.rules


def save_assessment(runs: Runs, run_id: str, new: Assessment) -> None:
    """Store it, with whatever an earlier one knew of the features."""
    if runs.find(run_id):
        earlier = None if new.features else runs.read_all(run_id, [ASSESSMENT]).get(ASSESSMENT)
        whole = new.but(features=new.features or parse_assessment(earlier).features)
        runs.write(run_id, ASSESSMENT, whole.model_dump_json().encode())


def parse_assessment(content: bytes | None) -> Assessment:
    fields = stored_fields(content, "a round's assessment", assessment.FORMAT) if content else {}
    return Assessment.model_validate(fields)


def _as_totals(means: list[list[float]]) -> dict[str, Any]:
    """Format 1 kept each block's mean, and gave all blocks the same weight."""
    tested = np.isfinite(means)
    return {"totals": Blocks.of(np.where(tested, means, 0.0), tested * 1.0).totals}
