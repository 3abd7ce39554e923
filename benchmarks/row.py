"""One line of the benchmark table."""

from collections.abc import Collection
from dataclasses import dataclass

from scipy.stats import gmean


@dataclass(frozen=True)
class Row:
    name: str
    ours: float
    peer: float
    target: float | None = None
    higher_is_better: bool = False
    note: str = ""

    @property
    def ratio(self) -> float:
        """Above 1 favours us."""
        above, below = (self.ours, self.peer) if self.higher_is_better else (self.peer, self.ours)
        return above / below if below else float("inf")


def overall(name: str, rows: Collection[Row], target: float | None = None) -> Row:
    """Their geometric mean."""
    ours, peer = gmean([(row.ours, row.peer) for row in rows])
    return Row(name, ours, peer, target, next(iter(rows)).higher_is_better)
