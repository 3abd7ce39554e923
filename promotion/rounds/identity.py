"""A round is identified by its settings and the content of its data, not by paths or dates."""

import hashlib
import json
import subprocess
from collections.abc import Sequence
from typing import Any

from promotion.config import FIRST_DEFAULTS, Config, Online
from promotion.data.sources import Sources
from promotion.lifecycle.records import Entrant


def settings(config: Config) -> dict[str, Any]:
    """The settings that name a round.

    Defaults are left out, so that a release which adds a key or changes a default does not restart
    finished rounds.
    """
    dumped = config.recorded(exclude_defaults=True)
    online = dumped.setdefault("online", {})
    for key in FIRST_DEFAULTS.keys() & config.online.model_fields_set:
        online[key] = getattr(config.online, key)
        if online[key] == FIRST_DEFAULTS[key]:
            del online[key]
    implied = config.model_copy(update={"online": Online(traffic=config.online.traffic)})
    for key in ("reward", "stages"):
        if getattr(config, key) == getattr(implied, key):
            online.pop(key, None)
    return {key: value for key, value in dumped.items() if value != {}}


def digests(sources: Sources) -> dict[str, str]:
    return {role: source.digest for role, source in sources.given.items()}


def round_key(config: Config, digests: dict[str, str], entrants: Sequence[Entrant] = ()) -> str:
    # Editing a reward function that lies beside the config changes the round, as a setting does.
    module = config.path.parent.joinpath(*config.reward.partition(":")[0].split(".")).with_suffix(
        ".py"
    )
    code = [module.read_bytes().hex()] if ":" in config.reward and module.is_file() else []
    return fingerprint(settings(config), digests, *code, *(e.identity for e in entrants))


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()[:12]


def git_commit(config: Config) -> str | None:
    """The commit that the config's folder is at, for the record. It is no part of the key."""
    try:
        command = ["git", "-C", str(config.path.parent), "rev-parse", "HEAD"]
        return subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True).strip()
    except OSError, subprocess.CalledProcessError:
        return None
