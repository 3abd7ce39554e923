"""Running repeats side by side, and keeping their results so that a rerun resumes."""

import os
import pickle
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from joblib import Parallel, delayed

from promotion.arrays import Floats

FOLDER = Path("build/reproduce")


def run(job: Callable[..., Any], cases: Iterable[tuple[Any, ...]]) -> list[Any]:
    workers = int(os.environ.get("WORKERS", "-1"))
    return Parallel(workers)(delayed(remembered)(job, case) for case in cases)


def remembered(job: Callable[..., Any], case: tuple[Any, ...]) -> Any:
    path = FOLDER / job.__name__ / "-".join(map(str, case))
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        (draft := path.with_name(f"{path.name}.draft")).write_bytes(pickle.dumps(job(*case)))
        draft.replace(path)
    return pickle.loads(path.read_bytes())


def with_error(values: Floats | list[float], digits: int = 2) -> str:
    """The mean, and its standard error in brackets. NaN is left out."""
    kept = np.array([value for value in values if np.isfinite(value)])
    if len(kept) < 2:
        return "-"
    return f"{kept.mean():.{digits}f} ({kept.std(ddof=1) / np.sqrt(len(kept)):.{digits}f})"


def table(title: str, rows: list[list[str]]) -> str:
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return f"### {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)
