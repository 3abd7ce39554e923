"""Where a round's work runs. The flows have a runner of their own, which uses Prefect."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from promotion.models.training import Fit, Trainer
    from promotion.rounds.status import Result
    from promotion.rounds.workshop import Workshop
    from promotion.search.surrogate import FitKernel

# Told the name of a task, how much of it is done, and how much there is.
Progress = Callable[[str, int, int], object]
Job = Callable[["Trainer"], "Fit"]


class Future(Protocol):
    """A job that has started."""

    def result(self) -> Fit: ...


# Starts a job under that name, and returns at once.
Submit = Callable[[str, Job], Future]


@dataclass(frozen=True)
class Workers:
    """What trains models. `count` jobs run at once."""

    submit: Submit
    count: int
    fit_kernel: FitKernel


class Runner:
    """Does a round's work in the calling process, with trials on threads."""

    def __init__(
        self, progress: Progress | None = None, fit_kernel: FitKernel | None = None
    ) -> None:
        self._fit_kernel = fit_kernel
        self.progress: Progress = progress or (lambda task, done, total: None)

    def prepare(self, fits_kernel: bool) -> None:
        """Start whatever is slow to start. Work is likely, and the data is about to be read."""

    def run(self, name: str, work: Callable[[], Result]) -> Result:
        """Do the "round", or within it the "search" or the "online" test."""
        return work()

    @contextmanager
    def workers(self, shop: Workshop) -> Iterator[Workers]:
        from promotion.search.surrogate import fit_here  # slow to import

        with ThreadPoolExecutor(shop.workers) as pool:
            fit = self._fit_kernel or fit_here
            yield Workers(lambda _, job: pool.submit(job, shop.trainer), shop.workers, fit)
