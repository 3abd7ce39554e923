"""Tables 1, 2, 4 and 5: a Gaussian bump offline, and the same bump shifted online."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

from promotion.arrays import Floats
from promotion.search.cas import lookahead
from reproduce import jobs, strategies

PROBLEMS, TRIALS, ROUNDS, ETA, RADIUS = 40, 25, 1000, 0.01, 0.08
# With one direction a problem, luck in the direction would be most of the error.
DIRECTIONS = 5
STATED = (0.01, 0.05, 0.1, 0.15, 0.2)
# The shifts at which this bump gives the paper's own row for BO.
CALIBRATED = (0.02, 0.097, 0.189, 0.279, 0.362)
ROWS = ("BO", "RS + UCB", "Our Strategy", "Best CAS", "Product defaults")
PUBLISHED = {
    1: (
        "1.00 0.91 0.70 0.46 0.27",
        "0.74 0.76 0.75 0.68 0.59",
        "0.95 0.91 0.84 0.77 -",
        "0.95 0.95 0.91 0.84 0.69",
        "",
    ),
    2: (
        "0.70 0.70 0.70 0.70",
        "0.70 0.73 0.75 0.76",
        "0.76 0.78 0.84 0.86",
        "0.91 0.91 0.91 0.91",
        "",
    ),
    4: ("0.72 0.72 0.72 0.72", "", "0.85 0.85 0.85 -", "0.92 0.92 0.92 0.92", ""),
    5: ("0.72 0.72 0.72 0.72", "", "0.68 0.72 0.85 0.84", "0.91 0.94 0.92 0.85", ""),
}


def bump(points: Floats, centre: Floats | float = 0.5) -> Floats:
    return np.exp(-np.square(points - centre).sum(axis=-1) / (2 * 0.05))


def offline(tau: float, seed: int) -> dict:
    """Each strategy's candidates, by K. They do not depend on the shift."""
    points, scores = strategies.bayesian_optimisation(bump, 2, TRIALS, seed)
    paper, ours = (
        strategies.cas(bump, 2, TRIALS, seed, tau, r, ahead)
        for r, ahead in ((RADIUS, 1), (None, lookahead(TRIALS, 2)))
    )
    random = np.random.default_rng([seed, 1]).random((TRIALS, 2))
    # Satisfactory points in the order drawn, and then the next best.
    random = random[np.argsort(-np.minimum(bump(random), tau), kind="stable")]
    return {
        "BO": points[[scores.argmax()]],
        "Best CAS": paper.points[paper.satisfactory()],
        **{("RS + UCB", k): random[:k] for k in range(2, 6)},
        **{("Our Strategy", k): paper.points[paper.dpp(k)] for k in range(2, 6)},
        **{("Product defaults", k): ours.points[ours.staged(k)] for k in range(2, 6)},
    }


def online(shift: float, k: int, y0: float, tau: float, seed: int) -> Floats:
    """Each row's deployed value, averaged over evenly spaced directions from a random one."""
    found, rng = jobs.remembered(offline, (tau, seed)), np.random.default_rng([seed, 2])
    angles = 2 * np.pi * (rng.random() + np.arange(DIRECTIONS) / DIRECTIONS)
    return np.mean([deployed(found, shift, angle, k, y0, rng) for angle in angles], axis=0)


def deployed(
    found: dict, shift: float, angle: float, k: int, y0: float, rng: np.random.Generator
) -> list[float]:
    centre, values = 0.5 + shift * np.array([np.cos(angle), np.sin(angle)]), []
    for row in ROWS:
        if not len(means := bump(found.get((row, k), found.get(row)), centre)):
            values.append(np.nan)
        elif row in found:
            values.append(means.max())
        elif row == "RS + UCB":
            values.append(means[strategies.ucb(means, ROUNDS, ETA, rng)])
        else:
            values.append(means[strategies.algorithm_2(means, ROUNDS, y0, ETA, rng).most_drawn])
    return values


def cases(shifts: tuple[float, ...]) -> dict[int, dict[str, tuple[float, int, float, float]]]:
    """By table and column: the shift, K, y0 and τ."""
    return {
        1: {
            f"λ = {stated}": (shift, 4, 0.7, 0.75)
            for stated, shift in zip(STATED, shifts, strict=True)
        },
        2: {f"K = {k}": (shifts[2], k, 0.7, 0.75) for k in (2, 3, 4, 5)},
        4: {f"y0 = {y0}": (shifts[2], 4, y0, 0.75) for y0 in (0.6, 0.7, 0.8, 0.9)},
        5: {f"τ = {tau}": (shifts[2], 4, 0.5, tau) for tau in (0.3, 0.5, 0.75, 0.9)},
    }


def report() -> Iterator[str]:
    jobs.run(offline, [(tau, seed) for tau in (0.3, 0.5, 0.75, 0.9) for seed in range(PROBLEMS)])
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, (reading, shifts) in zip(
        figure.subplots(1, 2, sharey=True),
        (("calibrated", CALIBRATED), ("literal", STATED)),
        strict=True,
    ):
        for number, columns in cases(shifts).items():
            values = np.array(
                [
                    jobs.run(online, [(*case, seed) for seed in range(PROBLEMS)])
                    for case in columns.values()
                ]
            )
            rows = [["Ours (error) / published", *columns]]
            for index, (row, published) in enumerate(zip(ROWS, PUBLISHED[number], strict=True)):
                theirs = [f" / {value}" for value in published.split()] or [""] * len(columns)
                rows.append(
                    [
                        row,
                        *(
                            jobs.with_error(v[:, index]) + t
                            for v, t in zip(values, theirs, strict=True)
                        ),
                    ]
                )
                if number == 1:
                    axes.plot(STATED, np.nanmean(values[..., index], axis=1), "o-", label=row)
            yield jobs.table(f"Table {number}, {reading}", rows)
        axes.set(title=f"Table 1, {reading}", xlabel="λ", ylabel="Deployed value")
    axes.legend()
    figure.savefig(jobs.FOLDER / "synthetic.png", dpi=90)
