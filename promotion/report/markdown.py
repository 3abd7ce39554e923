"""A verdict as Markdown, for MLflow's descriptions, Prefect's artifacts and a CI summary."""

import html
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from promotion.lifecycle.anomalies import Alert
    from promotion.lifecycle.records import Candidate

# Matplotlib's usual ones, without the grey, which is production's.
COLOURS = "#1f77b4 #ff7f0e #2ca02c #d62728 #9467bd #8c564b #e377c2 #bcbd22 #17becf".split()  # noqa: SIM905
HEADINGS = ("Version", "Offline", "Advantage", "Lower", "Upper", "Observations", "Verdict")


def summary(
    outcome: str | None,
    reason: str,
    candidates: Sequence[Candidate],
    notes: Sequence[str],
    alerts: Sequence[Alert] = (),
) -> str:
    blocks = [headline(outcome, reason), *map(format_alert, alerts)]
    if candidates:
        rows = [HEADINGS, ("---:",) * 6 + ("---",), *map(_row, candidates)]
        blocks.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    if notes:
        blocks.append("\n".join(f"- {escape(note)}" for note in notes))
    return "\n\n".join(blocks) + "\n"


def headline(outcome: str | None, reason: str) -> str:
    return f"**{title(outcome or 'no round')}.** {escape(reason)}"


def format_alert(alert: Alert) -> str:
    return f"**Alert: {title(alert.kind).lower()}.** {escape(alert.message)}"


def title(word: str) -> str:
    return word.replace("_", " ").capitalize()


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def colour(arm: int) -> str:
    return COLOURS[arm % len(COLOURS)]


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.4f}" if 1e-4 <= abs(value) < 10 else f"{value:.4g}"


def escape(text: str) -> str:
    """Text from users' files stays text. Entities, unlike backslashes, work in every dialect."""
    plain = html.escape(" ".join(text.split()), quote=False)
    return re.sub(
        r"[\\`*\[\]|~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)",
        lambda found: f"&#{ord(found[0])};",
        plain,
    )


def with_code(text: str) -> str:
    """Escape all but the plain commands and words that stand between backticks."""
    return re.sub(
        r"(`[\w :-]+`)|[^\s]+?(?=`|\s|$)", lambda m: m[1] or escape(m[0]), " ".join(text.split())
    )


def _row(c: Candidate) -> tuple[str, ...]:
    numbers = map(number, (c.offline, c.advantage, c.lower, c.upper))
    verdict = ": ".join(filter(None, (c.verdict, c.objection)))
    return (escape(c.version), *numbers, f"{c.observations:,}", escape(verdict))
