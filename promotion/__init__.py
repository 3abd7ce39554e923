"""Decides which model runs in production."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from promotion.comparison import compare
    from promotion.rounds.replaying import replay
    from promotion.serving.router import Router

__all__ = ["Router", "compare", "replay"]
# Imported on first use, so that the command line starts quickly.
_HOMES = {
    "Router": "promotion.serving.router",
    "compare": "promotion.comparison",
    "replay": "promotion.rounds.replaying",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
