"""Reading the tag `approval` as people write it, and saying when one has had no effect."""

import re
from collections.abc import Mapping

from promotion.errors import did_you_mean
from promotion.lifecycle.records import UNNAMED, Review

APPROVAL, IGNORED = "approval", "approval_ignored"
PENDING = "pending"
UNDO = "To undo a promotion, run `promotion rollback`."
ANSWER = re.compile(
    r"(?P<verb>approved?|reject(?:ed)?)(?: by (?P<by>[\w.@' -]{1,100}?))?"
    r"(?:[.!]*|\s*(?P<mark>[:;,!(–—]|\.\s|\s-|-\s)[\s-]*(?P<why>.*))",  # noqa: RUF001
    re.IGNORECASE | re.DOTALL,
)
# "approved, but wait for legal" is no approval. After a colon comes the reason, which may have
# such words, unless it begins with a condition.
CONDITION = re.compile(
    r"\b(but|if|unless|once|when|after|until|pending|provided|subject|except|only|not|wait)\b|\?",
    re.IGNORECASE,
)
HEDGE = re.compile(r"(but|if|only if|unless|pending|not yet|wait)\b|.*\?$", re.IGNORECASE)


def written(tags: Mapping[str, str]) -> str:
    """What a person has put in the tag, in any letter case of its key. Empty if nothing."""
    values = (value.strip() for key, value in tags.items() if key.strip().lower() == APPROVAL)
    return next((value for value in values if value.lower() not in ("", PENDING)), "")


def answer_in(tags: Mapping[str, str]) -> Review | None:
    """The answer that a version's tags give, if they give a clear one."""
    if not (found := ANSWER.fullmatch(written(tags).strip("\"'`“”"))):
        return None
    approved, why = found["verb"].lower().startswith("a"), (found["why"] or "").strip()
    terms = f"{found['by'] or ''} {why * (found['mark'] != ':')}"
    if approved and (CONDITION.search(terms) or HEDGE.match(why)):
        return None
    named = (value.strip() for key, value in tags.items() if key.strip().lower() == "reviewer")
    by = next(named, "") or (found["by"] or "").rstrip(". ") or UNNAMED
    why = why.removesuffix(")") if found["mark"] == "(" else why
    return Review(approved=approved, version=None, by=by[:200], why=why[:2000])


def unclear(version: str, tags: Mapping[str, str]) -> str | None:
    """What to tell whoever wrote something else than an answer on the waiting version."""
    if not (value := written(tags)) or answer_in(tags):
        return None
    word, known = re.split(r"\W+", value)[0].lower(), ("approved", "rejected")
    hint = "" if word in known else did_you_mean(word, known)
    return (
        f'The tag approval of version {version} is "{value[:100]}", which is no clear '
        f'answer{hint}, so the version still waits. Write "approved" or "rejected", and any '
        "reason after a colon. An approval cannot have conditions."
    )


def is_stray(tags: Mapping[str, str], recorded: str | None) -> bool:
    """Whether a version that awaits nobody has another answer than the journal has `recorded`."""
    if (value := written(tags)) in ("", recorded):
        return False
    answer = answer_in({APPROVAL: value})
    return not answer or recorded != ("approved" if answer.approved else "rejected")


def ignored(version: str, value: str, awaited: str | None) -> str:
    instead = f"The version to answer for is {awaited}." if awaited else UNDO
    return (
        f'Someone set the tag approval of version {version} to "{value[:100]}". That had no '
        f"effect, since the version was not awaiting approval. {instead}"
    )
