"""The journal's entries. This is a stored format: see docs/architecture.md."""

import json
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    SerializerFunctionWrapHandler,
    TypeAdapter,
    model_serializer,
    model_validator,
)

from promotion.errors import RegistryError
from promotion.lifecycle.anomalies import Alert, Anomaly, Finding
from promotion.lifecycle.frozen_model import Record

# The newest that can be read. Only a round with challengers needs 2; other entries are in 1.
FORMAT = 2
Stage = Literal["shadow", "canary", "watch"]
NESTED = ("terms", "ramp", "shadowed")


def stored_fields(text: str | bytes, what: str, newest: int) -> dict[str, Any]:
    """A stored record's fields, unless a later release wrote it."""
    fields: dict[str, Any] = json.loads(text)
    if fields["format"] > newest:
        raise RegistryError(
            f"{what} has format {fields['format']}, and this release reads up to {newest}; "
            "upgrade promotion"
        )
    return fields


class Outcome(StrEnum):
    """How a round stands, as commands report it."""

    PROMOTED = "promoted"  # a candidate was proven, and is or was in production
    REFRESHED = "refreshed"  # a rolling round put a newer model in the place of its own
    KEPT = "kept"  # the round ended, and production stayed as it was
    WAITING = "waiting"  # the round is open, or another process is at work
    AWAITING_APPROVAL = "awaiting_approval"  # a candidate is proven, and a person must decide
    ROLLED_BACK = "rolled_back"  # a rollback undid the round's promotion, or ended it early


class Entrant(Record):
    """A challenger, as the model that its `name` stood for when the round opened."""

    name: str
    uri: str | None = None  # one that cannot come to mean another model, as an alias can
    files: str | None = None
    version: str | None = None  # if it is a version of this model
    endpoint: str | None = None
    predictions: tuple[str, ...] = ()
    trained_until: float | None = None
    created: float | None = None

    @property
    def identity(self) -> tuple[object, ...]:
        return self.uri, self.endpoint, self.predictions, self.trained_until


class Candidate(Record):
    """A staged version, and once it is tested, what the evidence says of it.

    It comes from a `trial` of the search, or is the `challenger` of that name. One that is only a
    column of predictions has that name for its version.
    """

    version: str
    trial: int | None = None
    run_id: str = ""
    offline: float | None = None
    score: float | None = None  # on the round's traffic
    baseline_score: float | None = None
    advantage: float | None = None
    lower: float | None = None
    upper: float | None = None
    observations: int = 0
    per_request: float | None = None
    served: int | None = None
    verdict: str | None = None
    objection: str | None = None
    blend: tuple[int, ...] = ()  # the trials that it merges, if it is a blend
    challenger: str | None = None
    changes: tuple[str, ...] = ()  # what promoting the challenger would change for callers

    @property
    def registered(self) -> bool:
        return self.version != self.challenger

    @property
    def name(self) -> str:
        """What a sentence calls it."""
        return f"version {self.version}" if self.registered else self.version


class Terms(Record):
    """What a live round learned from history, and judges all its traffic by."""

    margin: float
    classes: tuple[str, ...] | None
    label_range: tuple[float, float]
    swapped: bool = False  # whether the baseline gives the other class's probability
    segments: dict[str, tuple[str, ...]] = {}
    gaps: tuple[float, ...] = ()  # the most that each candidate differed from model 0 on history
    vetted: int = 0  # the requests or units of history behind those
    repeating: dict[str, Literal["units", "ids"]] = {}  # an id that repeats in history
    suspicion: str | None = None  # why the baseline may be misread


class Ramp(Record):
    """How far a canary's share of the traffic has been raised."""

    step: int = 0
    served_before: tuple[int, ...] = ()  # each model's requests when that step began
    allocated_on: int = 0  # the observations behind the present chances


class Shadowed(Record):
    """What shadow proved, kept for a canary that only checks health."""

    proof: tuple[Candidate, ...] = ()
    proven: tuple[int, ...] = ()  # the models that it proves, the best first
    reasons: tuple[str, ...] = ()  # the proof of each of those, in a sentence
    doubted: tuple[int, ...] = ()  # those whose proof is in doubt


class Routing(Record):
    """How routers treat traffic during one stage of a live round. Times are Unix seconds.

    Model 0 is the baseline. In the watch it is the replaced version, and model 1 is production.
    The journal stores the fields of `terms`, `ramp` and `shadowed` beside the others.
    """

    round: str
    stage: Stage
    events: str  # the id of the event store
    versions: tuple[str, ...]
    chances: tuple[float, ...]
    started: float
    until: float  # when enrolment ends
    pulled: dict[int, str] = {}  # why a model is out, by its number
    silent_since: float | None = None  # the last request, while traffic has stopped
    terms: Terms
    ramp: Ramp = Ramp()
    shadowed: Shadowed = Shadowed()

    @model_validator(mode="before")
    @classmethod
    def _nest(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return dict.fromkeys(NESTED, fields) | fields

    @model_serializer(mode="wrap")
    def _flatten(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields: dict[str, Any] = dump(self)
        for name in NESTED:
            fields |= fields.pop(name)
        return fields

    @property
    def test(self) -> str:
        """The key of this stage's events."""
        return f"{self.round}/{self.stage}"

    @property
    def production(self) -> int:
        return int(self.stage == "watch")


class Rolling(Record):
    """How a rolling round cut its table. Times are Unix seconds, or as written if not `dated`.

    History runs up to `after`, without the spans `left_out`, and the new rows on to `until`.
    """

    after: float
    until: float
    left_out: tuple[tuple[float, float], ...]
    dated: bool
    broken: str | None  # what is wrong with the new rows' labels
    refresh: bool  # production came from such a round, and needs no proof to be replaced
    future: bool = False  # the table has rows whose date had not come yet
    masks: tuple[tuple[str, float, float], ...] = ()  # columns that count as null in a span
    ignored_columns: tuple[str, ...] = ()
    time_step: float = 0.0  # the usual seconds between days that have rows
    anomalies: tuple[Anomaly, ...] = ()  # of every period so far
    findings: tuple[Finding, ...] = ()
    # Added columns that have history, and those that this round proposes, with their row counts.
    learnable_columns: dict[str, int] = {}
    proposed_columns: dict[str, int] = {}

    @property
    def anomalous_features(self) -> list[str]:
        """The features that failed validation in the new rows, or that the table has lost."""
        findings = (finding for finding in self.findings if finding.affects_feature)
        return [str(finding.alert.column) for finding in findings]


class Period(Record):
    """One period of a backtest: the round at its `start`, and each policy's loss on it.

    `loss` is None while nothing is in production.
    """

    start: str
    rows: int
    outcome: Outcome | None
    reason: str
    loss: float | None
    retrained: float
    never_retrained: float


class Entry(Record):
    """What every entry of the journal has."""

    format: int = 1
    at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    # Unique to each writer, since MLflow lets two writers of an equal value both succeed.
    writer: str = ""


class Leased(Entry):
    """A process takes the lease. From here on, only it may append."""

    kind: Literal["leased"] = "leased"
    host: str
    pid: int
    pid_namespace: str


class Released(Entry):
    """The lease is free again."""

    kind: Literal["released"] = "released"


class Opened(Entry):
    """A round begins, with its settings and baseline frozen.

    `baseline` differs from `production` only under a negative margin. None is the constant
    predictor. `alpha` is this round's own, which is less than the config's unless all its traffic
    is `new_rows`. A `premature` round has too few days to promote anything, and spends nothing.
    """

    kind: Literal["opened"] = "opened"
    round: str
    key: str
    run_id: str
    alias: str
    production: str | None
    baseline: str | None
    alpha: float
    settings: dict[str, Any]
    digests: dict[str, str]
    sources: dict[str, str] = {}
    commit: str | None = None
    changes: tuple[str, ...] = ()  # what promoting a trial would change for callers
    notes: tuple[str, ...]
    span: tuple[float, float] | None = None  # the first and last time of dated file traffic
    new_rows: float = 1.0
    premature: bool = False
    rolling: Rolling | None = None
    challengers: tuple[Entrant, ...] = ()


class Staged(Entry):
    """A round's candidates are registered, and marked as staging."""

    kind: Literal["staged"] = "staged"
    round: str
    metric: str
    search: str  # the tag of its trials
    threshold: float  # the offline score from which they count as satisfactory
    candidates: tuple[Candidate, ...]
    notes: tuple[str, ...]
    kernel: tuple[float, ...] = ()  # of the GP, if this search learned one: see `Kernel.numbers`


class Routed(Entry):
    """A live round's routing, in place of its last."""

    kind: Literal["planned"] = "planned"
    routing: Routing = Field(alias="plan")


class WatchEnded(Entry):
    """A watch is over, and production stays."""

    kind: Literal["watch_ended"] = "watch_ended"
    round: str
    reason: str
    failed: bool = False  # production should have been rolled back, and could not be


class Proven(Entry):
    """A winner waits for approval, until `deadline`."""

    kind: Literal["proven"] = "proven"
    round: str
    reason: str
    winner: str
    candidates: tuple[Candidate, ...]
    deadline: float
    alerts: tuple[Alert, ...] = ()


# Who answered, if the tag `reviewer` did not say.
UNNAMED = "an unnamed reviewer"


class Review(Record):
    """A person's answer, about that version against the round's baseline."""

    approved: bool
    version: str | None
    by: str
    why: str


class Decided(Entry):
    """A round ends. With a `winner`, this is the intent to move the alias.

    An `abandoned` round was never judged, so the same settings and data may open another.
    A `halted` one was stopped by its guardrails, and a `cancelled` one by `rollback`.
    """

    kind: Literal["decided"] = "decided"
    round: str
    reason: str
    winner: str | None = None
    candidates: tuple[Candidate, ...] = ()
    abandoned: bool = False
    halted: bool = False
    cancelled: bool = False
    review: Review | None = None
    watch: Routing | None = None
    alerts: tuple[Alert, ...] = ()


class RolledBack(Entry):
    """The intent to move the alias back from `source` to `target`. It ends any open round.

    If a person asked for it, it says `by` whom and `why`.
    """

    kind: Literal["rolled_back"] = "rolled_back"
    alias: str
    source: str | None
    target: str
    reason: str
    by: str = ""
    why: str = ""

    @property
    def is_repair(self) -> bool:
        """The first release recorded a repair of the stage as a rollback to the same version."""
        return self.source == self.target

    @property
    def goes_forward(self) -> bool:
        return self.source is None or int(self.target) > int(self.source)


class Settled(Entry):
    """The registry now shows every intent above."""

    kind: Literal["settled"] = "settled"


AnyEntry = (
    Leased
    | Released
    | Opened
    | Staged
    | Routed
    | WatchEnded
    | Proven
    | Decided
    | RolledBack
    | Settled
)
ENTRY: TypeAdapter[AnyEntry] = TypeAdapter(Annotated[AnyEntry, Field(discriminator="kind")])
