"""What a person should do next about a round."""

from promotion.lifecycle.state import Round
from promotion.online.gate import CLOSEST, Verdict
from promotion.report.story import Story, when

LATER = "Run `promotion promote` when there is newer traffic"
REMEDIES = {
    Verdict.FADED: "The data is changing. Train on newer rows, and run `promotion promote` again.",
    Verdict.UNSTEADY: f"{LATER}, over a longer period. Testing the same rows again proves little.",
    Verdict.UNPROVEN: f"{LATER}, and more of it. Testing the same rows again proves little.",
    Verdict.BLOCKED: "Look into the objection. Then correct the data or the model, and run again.",
    Verdict.WORSE: "More traffic will not help. Try newer training rows, or other features.",
}


def next_step(round: Round, story: Story) -> str:
    """Commands are between backticks."""
    rolling = round.opened.rolling
    if round.winner and round.winner == story.serving:
        watch = f"It is watched until {when(round.routing.until)}. " if round.routing else ""
        undo = " To undo this, run `promotion rollback`." * story.can_be_undone
        return f"Nothing is needed. {watch}".strip() + undo
    if round.proven and not round.ended:
        if rolling and rolling.broken:
            return "If the rows are right, run `promotion approve`. If not, correct them or wait."
        return "Run `promotion approve` or `promotion reject`, or answer in MLflow."
    if not round.ended:
        live = "Keep sending traffic and labels. Each `promotion promote` looks at what has come."
        return live if round.routing else "Run `promotion promote`, unless it is running already."
    if round.winner or round is not story.rounds[-1]:
        return "Nothing is needed. The model's page in MLflow says what serves now."
    if rolling:
        return "Nothing is needed. The next round runs once enough new rows have come."
    verdicts = {candidate.verdict for candidate in round.candidates}
    remedy = next((REMEDIES[v] for v in CLOSEST if v in verdicts and v in REMEDIES), None)
    if round.proven or round.review or not remedy:
        return f"{LATER}."
    if round.routed and verdicts & {Verdict.UNSTEADY, Verdict.UNPROVEN}:
        return (
            "Raise online.max_days or test fewer candidates, and run `promotion promote --again`."
        )
    return remedy


def how_to_answer(round: Round) -> tuple[str, ...]:
    """The steps by which a reviewer approves or rejects a waiting winner in MLflow."""
    assert round.proven
    return (
        f"On the page of version {round.proven.winner}, add a tag `reviewer` with your name.",
        "Change its tag `approval` to `approved: your reason` or `rejected: your reason`.",
        "That takes effect at the next `promotion promote`, or the next run of the scheduled "
        "monitor. `promotion approve --by NAME --reason TEXT` takes effect at once.",
        'MLflow\'s "Promote model" button is not an approval. It only copies the version.',
    )
