"""BoTorch in a process of its own.

There it loads while the data does, and holds no lock that trials need. And torch never shares a
process with XGBoost, whose second copy of OpenMP is reported to crash on macOS.
"""

import os
import threading
import time
from concurrent.futures import BrokenExecutor, Future
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from loky import ProcessPoolExecutor

from promotion.errors import PromotionError, first_line

from .environment import collect_less

if TYPE_CHECKING:
    from promotion.arrays import Floats
    from promotion.search.kernel import Kernel


class GpProcess(AbstractContextManager["GpProcess"]):
    """A worker that fits kernels. It ends however this process does."""

    def __init__(self) -> None:
        self._pool = ProcessPoolExecutor(1, initializer=_follow, initargs=(os.getpid(),))
        self._loading: Future[int] | None = None

    def start(self) -> Future[int]:
        """Begin to load BoTorch, which the first fit would wait for. The result is its pid."""
        self._loading = self._loading or self._pool.submit(_load)
        return self._loading

    def fit(self, points: Floats, targets: Floats, start: Kernel) -> Kernel:
        from promotion.search.surrogate import fit_here

        try:
            if not self.start().exception():
                kernel: Kernel = self._pool.submit(fit_here, points, targets, start).result()
                return kernel
        except BrokenExecutor:
            pass
        except Exception as error:  # noqa: BLE001 (the search goes on with its last kernel)
            raise ValueError(first_line(error)) from None
        raise PromotionError(
            "the process that runs BoTorch ended; check that `import botorch` works and that "
            "memory suffices, and run again to resume"
        )

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(kill_workers=True)


def _follow(parent: int) -> None:
    """Make the worker silent, and have it end when its parent is killed."""

    def wait() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(0)

    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    collect_less()
    threading.Thread(target=wait, daemon=True).start()


def _load() -> int:
    """Import BoTorch, and the SymPy that torch would import in the first fit. Returns the pid."""
    import torch.fx.experimental.symbolic_shapes  # noqa: F401

    import promotion.search.fitting  # noqa: F401

    return os.getpid()
