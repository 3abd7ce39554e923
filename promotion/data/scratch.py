"""Temporary storage: private folders, and a spool that moves to disk when it outgrows memory."""

import pickle
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any

# About 400 MB: a million rows of twenty columns.
CELLS_IN_MEMORY = 20_000_000


def scratch_folder() -> Path:
    """Make a folder, private to this user, that is removed when the process ends."""
    return Path(tempfile.mkdtemp(dir=_scratch().name))


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="promotion-")


class Spool:
    """Numbered items, kept in memory while all of them fit, and from then on in a folder."""

    def __init__(self, room: int | None = None) -> None:
        self._room = CELLS_IN_MEMORY if room is None else room
        self._held: dict[int, tuple[Any, int]] = {}
        self._count, self._spilled = 0, False

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        return map(self.get, range(self._count))

    def add(self, item: Any, cells: int) -> int:
        """Keep an item that is as large as so many `cells`, and return its number."""
        self._held[self._count] = item, cells
        self._spilled |= sum(size for _, size in self._held.values()) > self._room
        while self._spilled and self._held:
            number, (held, _) = self._held.popitem()
            (self._folder / str(number)).write_bytes(pickle.dumps(held, protocol=5))
        self._count += 1
        return self._count - 1

    def get(self, number: int) -> Any:
        if number in self._held:
            return self._held[number][0]
        return pickle.loads((self._folder / str(number)).read_bytes())

    def pop(self, number: int) -> Any:
        item = self.get(number)
        if self._held.pop(number, None) is None:
            (self._folder / str(number)).unlink()
        return item

    @cached_property
    def _folder(self) -> Path:
        weakref.finalize(self, shutil.rmtree, folder := scratch_folder(), ignore_errors=True)
        return folder
