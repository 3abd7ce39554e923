"""Sharing a description with people. Our lines are replaced, and all that they wrote stays.

Each of our lines ends in a comment with its length and checksum, which Markdown hides. So a note is
found wherever it is typed, even inside a line. A line of ours that someone has rewritten is theirs.
"""

import re
from collections.abc import Sequence
from zlib import crc32

# Some of MLflow's stores refuse a longer description.
LONGEST = 5000
MARKED = re.compile(r"(.*?)<!--(\d{1,4}) ([0-9a-f]{6})-->", re.DOTALL)
# What the first release wrote, without marks: on a version, and on a round's run.
UNMARKED = re.compile(
    r"^.*\[Open the report\]\(\S+\) or \[the round\]\(\S+\)\."
    r"|^\*\*[A-Z][a-z ]+\.\*\* .*\[Open the report\]\(\S+\)$(\n+- Version \d+: .*\.$)*",
    re.MULTILINE,
)


def theirs(description: str) -> str:
    """All but our lines."""
    marked, end, rest = description.rpartition("-->")
    kept, lines = MARKED.subn(_without_ours, marked + end)
    return (kept + rest if lines else UNMARKED.sub("", description)).strip()


def room(description: str) -> int:
    """How long our lines may be together, each counted with `length`."""
    return LONGEST - len(theirs(description))


def length(line: str) -> int:
    return len(_marked(line)) + 2


def with_ours(description: str, lines: Sequence[str]) -> str:
    """The description with these lines in place of our old ones, as many as there is room for."""
    text, left, listing = "", room(description), False
    for line in lines:
        if (left := left - length(line)) < 0:
            break
        item = bool(re.match(r"(-|\d+\.) ", line))
        text += ("\n" if item and listing else "\n\n") + _marked(line)
        listing = item
    return f"{text}\n\n{theirs(description)}".strip()


def _marked(line: str) -> str:
    return f"{line}<!--{len(line)} {_checksum(line)}-->"


def _checksum(line: str) -> str:
    return f"{crc32(line.encode()) & 0xFFFFFF:06x}"


def _without_ours(found: re.Match[str]) -> str:
    """Of the text up to a mark, the one stretch that is not part of the marked line."""
    text = found[1].lstrip("\n")
    extra = len(text) - int(found[2])
    for place in range(int(found[2]) + 1) if extra >= 0 else ():
        if _checksum(text[:place] + text[place + extra :]) == found[3]:
            return "\n" * bool(extra) + text[place : place + extra]
    return found[1]
