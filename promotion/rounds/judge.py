"""The gate's decision, on files and live alike: a finding on each candidate, a reason, a step."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from math import ceil, isfinite
from typing import Self

import numpy as np

from promotion.arrays import Mask
from promotion.config import Config
from promotion.errors import quoted
from promotion.lifecycle.phases import Action, Step, with_verdict
from promotion.lifecycle.state import Round
from promotion.online.blocks import Blocks, blocks_needed, holds_lately, lately
from promotion.online.findings import Finding, findings
from promotion.online.gate import Decision, Evidence, Rules, Verdict, closest, decide
from promotion.report.markdown import capitalised

# Fewer observations than this say nothing about whether more would prove an arm.
FEW = 100


@dataclass(frozen=True)
class Judgement:
    """The gate's decision on some evidence, put into words.

    `names` and `baseline` are the models as a sentence calls them: "version 3", say.
    """

    config: Config
    evidence: Evidence
    rules: Rules
    names: Sequence[str]
    baseline: str

    @classmethod
    def of(cls, round: Round, config: Config, evidence: Evidence, rules: Rules) -> Self:
        names = [candidate.name for candidate in round.candidates]
        return cls(config, evidence, rules, names, _baseline_name(round.opened.baseline, config))

    @cached_property
    def decision(self) -> Decision:
        return decide(self.evidence, self.rules)

    @property
    def findings(self) -> list[Finding]:
        return findings(self.evidence, self.rules, self.config.reward, self.decision)

    def step(self, round: Round) -> Step:
        """What the round should do, if this were all the evidence it will get."""
        pairs, best = zip(round.candidates, self.findings, strict=True), self.decision.best
        candidates = tuple(candidate.but(**asdict(found)) for candidate, found in pairs)
        winner, reason = None if best is None else candidates[best], self.reason
        if winner and not winner.registered:
            candidates, winner = with_verdict(candidates, None), None
            reason += (
                " Production stays, since a column is no model; to promote one, name it in "
                'search.challengers as { uri = "models:/…", predictions = "COLUMN" }.'
            )
        return Step(
            Action.PROMOTE if winner else Action.KEEP,
            reason,
            candidates=candidates,
            winner=winner.version if winner else None,
            held=best != self.decision.winner,
            evidence=(self.evidence, self.rules),
        )

    @property
    def reason(self) -> str:
        """A sentence about the arm that came closest, and any about what had to be assumed."""
        arm = closest(self.evidence, self.rules, self.decision.verdicts)
        if arm == self.decision.best:
            return self.proof_of(arm)
        needed = self.evidence.tally.needed(self.rules.alpha / len(self.names), self.rules.margin)
        return self._shortfall(arm, needed[arm]) + self._assumptions

    def proof_of(self, arm: int) -> str:
        name = capitalised(self.names[arm])
        if doubt := self.evidence.doubt(arm):
            claim = f"{name} seems {self._better}, with {self._lead(arm)}, but {doubt}."
        else:
            lead = f"{self._lead(arm)} (at least {self.decision.bounds.lower[arm]:.3g})"
            claim = f"{name} is proven {self._better}, with {lead}."
        return claim + self._assumptions

    def standing_of(self, arm: int, grounds: str) -> str:
        """The reason for choosing an arm that needs no proof."""
        name, lower, upper = capitalised(self.names[arm]), *(b[arm] for b in self.decision.bounds)
        across = " across days" if upper < 0 else ""
        return (
            f"{name} is chosen, {grounds}. On the new rows it has {self._lead(arm)} "
            f"({lower:.3g} to {upper:.3g}), and {self.baseline} is not proven better{across}."
        )

    def refusal(self, arms: Mask) -> str:
        """The reason why none of these arms, which need no proof, can be chosen."""
        arm = int(
            np.where(arms, np.nan_to_num(self.evidence.tally.mean, nan=-1e300), -np.inf).argmax()
        )
        why = self.evidence.objections[arm] or f"is proven worse than {self.baseline}"
        return f"No candidate may ship: the best, {self.names[arm]}, {why}, with {self._lead(arm)}."

    def _shortfall(self, arm: int, needed: float) -> str:
        name, lead, count = self.names[arm], self._lead(arm), self.evidence.tally.count[arm]
        start = f"No candidate is proven {self._better}:"
        match self.decision.verdicts[arm]:
            case Verdict.WORSE:
                how = "short of the margin against" if self.rules.margin else "worse than"
                best = f"the best, {name}, has {lead}"
                return f"Every candidate is proven {how} {self.baseline}; {best}."
            case Verdict.BLOCKED:
                return f"{start} {name} is blocked, since it {self.evidence.objections[arm]}."
            case Verdict.FADED:
                return f"{start} {name} has {lead}, but {self._fading(arm)}."
            case Verdict.UNSTEADY:
                return f"{start} {name} has {lead}, but {self._unsteadiness(arm)}."
        if not count:
            return f"{start} there is no evidence yet."
        more = _more(needed - count, self._noun)
        if count < FEW and not isfinite(needed):
            more = f"many more {self._noun} would be needed"
        return f"{start} {name} comes closest, with {lead}; {more}."

    @property
    def _assumptions(self) -> str:
        """What was inferred about which rows are independent, or taken on trust."""
        inferred, rows = self.evidence.inferred, self._requests
        days = [blocks.column for blocks in inferred if blocks.in_time]
        ids = [blocks.column for blocks in inferred if not blocks.in_time]
        said = ""
        if days and self.rules.min_blocks:
            said += f" Days are read from {quoted(days)}."
        elif not days and self.evidence.blocks.kind == "slices":
            said += f" No column shows the days, so {self._noun} are taken as independent."
        if ids:
            said += f" {rows.capitalize()} with the same {quoted(ids)} are also judged as one."
        return said

    @property
    def _better(self) -> str:
        if margin := self.rules.margin:
            return f"to clear the margin of {margin:.3g} against {self.baseline}"
        return f"better than {self.baseline}"

    @property
    def _requests(self) -> str:
        if self.config.task == "ranking":
            return "queries"
        return "requests" if self.config.live else "rows"

    @property
    def _noun(self) -> str:
        return "units" if self.config.data.unit else self._requests

    def _lead(self, arm: int) -> str:
        tally, config = self.evidence.tally, self.config
        seen = f"{tally.count[arm]:,} {self._noun}"
        if config.proving_stage == "canary" and not config.live:
            seen += " of a canary rehearsal"
        reward = "weighted clicks" if config.online.clicks else config.reward
        return f"an advantage of {tally.mean[arm]:.3g} in {reward} over {seen}"

    def _fading(self, arm: int) -> str:
        blocks = self.decision.failed[arm]
        if holds_lately(blocks, self.rules.margin)[arm]:
            blocks = self.rules.readable(blocks)
        count = lately(blocks)
        if not (weight := blocks.weights[arm, -count:].sum()):
            return f"it was not under test in the last {_counted(count, blocks)}"
        mean = blocks.sums[arm, -count:].sum() / weight
        return f"over the last {_counted(count, blocks)} it has faded to {mean:.3g}"

    def _unsteadiness(self, arm: int) -> str:
        blocks, rules = self.decision.failed[arm], self.rules
        if not blocks.in_time:
            column = quoted([blocks.column])
            return f"that is not proven once {self._requests} with the same {column} count as one"
        have, fewest = int(blocks.count[arm]), max(rules.min_blocks, 2)
        if blocks.kind == "slices":  # more rows make them longer, and no more numerous
            need = max(fewest, blocks_needed(blocks, rules.margin, rules.block_alpha)[arm])
            more = _more(self.evidence.tally.count[arm] * (need / have - 1), self._noun)
            return f"it varies too much across {have} equal parts of the traffic; {more}"
        if have < fewest:
            spans = f"traffic spans only {_counted(have, blocks)}"
            return (
                f"{spans} and min_days is {rules.min_blocks}; {_more(fewest - have, blocks.kind)}"
            )
        need = blocks_needed(blocks, rules.margin, rules.block_alpha)[arm]
        if need <= have:
            return "the block test is read only once a week"
        more = _more(need - have, blocks.kind)
        return f"it varies too much across {_counted(have, blocks)} of traffic; {more}"


def _baseline_name(version: str | None, config: Config) -> str:
    if version:
        return f"version {version}"
    if config.online.baseline:
        return "the logged predictions"
    return "the constant predictor" + " (a random order)" * (config.task == "ranking")


def _counted(count: int, blocks: Blocks) -> str:
    return f"{count} {blocks.kind.removesuffix('s' * (count == 1))}"


def _more(amount: float, noun: str) -> str:
    if not isfinite(amount):
        return f"more {noun} like these would not prove it"
    return f"about {float(f'{max(1, ceil(amount)):.2g}'):,.0f} more {noun} would be needed"
