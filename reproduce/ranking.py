"""Table 3: learning to rank, by Appendix G and by the product's defaults."""

import tempfile
from collections.abc import Iterator
from functools import cache
from itertools import groupby
from pathlib import Path

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor

from harness.sets import find
from promotion.arrays import Floats
from promotion.config import Config, Range
from promotion.data.dataset import load_dataset
from promotion.data.sources import find_sources
from promotion.models import packaged
from promotion.models.tasks import search_space
from promotion.models.training import Trainer
from promotion.online.blocks import slices
from promotion.online.gate import Rules, decide
from promotion.online.replay import Recording, Scored, replay
from promotion.online.rewards import Ndcg, Truth
from promotion.search.cas import lookahead
from promotion.search.space import Space
from reproduce import jobs, strategies

SEEDS, TRIALS, FOLDS = 20, 100, 5
SURROGATE_TRIALS, BATCH = 400, 20
TOP_1 = Ndcg(1)
TABLE_6 = {
    "alpha": Range(low=0, high=10),
    "eta": Range(low=1e-3, high=1, log=True),
    "gamma": Range(low=0, high=5),
    "lambda": Range(low=0, high=10, log=True),
    "max_delta_step": Range(low=1e-3, high=10),
    "max_depth": Range(low=2, high=16, integer=True),
    "num_boost_round": Range(low=10, high=500, integer=True),
    "early_stopping_rounds": 0,
}
# The folder under DATA, the baseline y0, and the parameters that Appendix G.1 leaves out.
SETS = {"mq2008": (0.33, ()), "mslr": (0.42, ("alpha", "gamma"))}


class Problem:
    """Trains on one split, and scores its test file. A `fold` re-splits all three files."""

    def __init__(self, name: str, paper: bool, fold: int | None = None) -> None:
        files = [str(find(f"{name}/{part}.txt")) for part in ("train", "vali", "test")]
        with tempfile.TemporaryDirectory() as folder:
            train, validation, test = files if fold is None else _refold(files, fold, Path(folder))
            settings = {
                "name": name,
                "task": "ranking",
                "data": {"train": train, "validation": validation},
                "search": {"refit": False} | ({"metric": "ndcg@9999"} if paper else {}),
                "online": {"traffic": test},
            }
            config = Config.model_validate(settings)
            dataset = load_dataset(config, find_sources(config))
        published = {key: value for key, value in TABLE_6.items() if key not in SETS[name][1]}
        self.space = Space(published if paper else search_space(config))
        self.dimensions, self._trainer = len(self.space.axes), Trainer(config, dataset, threads=1)
        self._rows = type(dataset.sample).join([part.rows for part in dataset.traffic])
        self.truth = dataset.truth(self._rows)
        self.fits = []

    def train(self, point: Floats) -> float:
        self.fits.append(fit := self._trainer.fit(self.space.decode(point)))
        return fit.offline

    def predictions(self, fits: list) -> Floats:
        return np.array([packaged.load(fit.model).predict(self._rows.features) for fit in fits])

    def top_1(self, point: Floats) -> float:
        fit = self._trainer.fit(self.space.decode(point))
        return float(TOP_1.earned(self.predictions([fit]), self.truth).mean())


def _refold(files: list[str], fold: int, folder: Path) -> list[str]:
    """Two folds to train on, one to validate on, and the online and unseen ones in one file."""
    lines = [line for file in files for line in Path(file).read_text().splitlines(keepends=True)]
    queries = ["".join(rows) for _, rows in groupby(lines, lambda line: line.split()[1])]
    folds = np.array_split(np.arange(len(queries)), FOLDS)
    for name, steps in ("train", (0, 1)), ("validation", (2,)), ("test", (3, 4)):
        (folder / name).write_text(
            "".join(queries[q] for s in steps for q in folds[(fold + s) % FOLDS])
        )
    return [str(folder / name) for name in ("train", "validation", "test")]


problem = cache(Problem)


def random_trials(name: str, batch: int) -> list[tuple[Floats, float]]:
    task = problem(name, paper=True)
    points = np.random.default_rng([batch, 1]).random((BATCH, task.dimensions))
    return [(point, task.train(point)) for point in points]


@cache
def surrogate(name: str) -> tuple[strategies.Objective, float]:
    """Appendix G.1's model of validation NDCG, and τ at the 90th percentile of its trials."""
    batches = [jobs.remembered(random_trials, (name, n)) for n in range(SURROGATE_TRIALS // BATCH)]
    points, scores = zip(*(trial for batch in batches for trial in batch), strict=True)
    forest = ExtraTreesRegressor(random_state=0).fit(points, scores)
    return lambda point: float(forest.predict([point])[0]), float(np.quantile(scores, 0.9))


def paper_protocol(name: str, seed: int) -> tuple[float, float]:
    """NDCG@1 of BO's best, and of the paper's strategy over ten online phases."""
    task = problem(name, paper=True)
    (objective, tau) = surrogate(name)
    rng = np.random.default_rng(seed)
    points, scores = strategies.bayesian_optimisation(objective, task.dimensions, TRIALS, seed)
    found = strategies.cas(
        objective, task.dimensions, TRIALS, seed, tau, 0.15 * task.dimensions**0.5
    )
    means = np.array([task.top_1(point) for point in found.points[found.dpp(4)]])
    online = (
        strategies.algorithm_2(means, 4000, SETS[name][0], 0.5, rng, explore=100) for _ in range(10)
    )
    return task.top_1(points[scores.argmax()]), float(
        np.mean([means[run.most_drawn] for run in online])
    )


def defaults(name: str, seed: int, fold: int | None) -> dict[str, Floats]:
    """Test predictions of BO's best, of the staged eight, and of every trial, with their scores."""
    task = problem(name, False, fold)
    task.fits = []
    _, scores = strategies.bayesian_optimisation(task.train, task.dimensions, TRIALS, seed)
    best, task.fits = task.fits[scores.argmax()], []
    found = strategies.cas(task.train, task.dimensions, TRIALS, seed, ahead=lookahead(TRIALS, 2))
    everything = task.predictions(task.fits).astype(np.float32)
    return {
        "bo": task.predictions([best])[0],
        "staged": everything[found.staged(8)],
        "all": everything,
        "scores": found.scores,
    }


def shadow(run: dict[str, Floats], truth: Truth, queries: int) -> tuple[int, bool]:
    """On the first `queries`, against BO: the arm that ranks first, and if it is promoted."""
    rows = truth.starts[queries] if queries < len(truth.starts) else len(truth.labels)
    predictions, rules = np.vstack([run["bo"], run["staged"]])[:, :rows], Rules(0.05, 0.0, 7)
    scored = Scored(
        predictions, Truth(truth.labels[:rows], truth.starts[:queries]), slices(queries, 7)
    )
    decision = decide(
        replay(Recording([scored], len(run["staged"]), queries), TOP_1, rules, ["shadow"], 0), rules
    )
    return int(decision.bounds.lower.argmax()), decision.winner is not None


def held_out(name: str) -> tuple[str, float]:
    """The gain on queries that the online phase never saw, with its error by query."""
    gains, promoted = [], []
    for fold, run in enumerate(jobs.run(defaults, [(name, fold, fold) for fold in range(FOLDS)])):
        truth = problem(name, False, fold).truth
        arm, proven = shadow(run, truth, half := len(truth.starts) // 2)
        baseline, chosen = TOP_1.earned(np.vstack([run["bo"], run["staged"][arm]]), truth)
        gains.extend((chosen - baseline)[half:])
        promoted.append(proven)
    return jobs.with_error(gains, 3), float(np.mean(promoted))


def report(name: str = "mq2008") -> Iterator[str]:
    if not find(f"{name}/train.txt"):
        return
    runs = jobs.run(defaults, [(name, seed, None) for seed in range(SEEDS)])
    truth = problem(name, False).truth
    picks = [shadow(run, truth, len(truth.starts)) for run in runs]
    pairs = [
        np.vstack([run["bo"], run["staged"][arm]])
        for run, (arm, _) in zip(runs, picks, strict=True)
    ]
    bo, ours = np.array([TOP_1.earned(pair, truth).mean(axis=1) for pair in pairs]).T
    unseen, _ = held_out(name)
    jobs.run(random_trials, [(name, batch) for batch in range(SURROGATE_TRIALS // BATCH)])
    paper_bo, paper = np.array(jobs.run(paper_protocol, [(name, seed) for seed in range(SEEDS)])).T

    def row(title: str, baseline: Floats, chosen: Floats) -> list[str]:
        return [
            title,
            *(jobs.with_error(values, 3) for values in (baseline, chosen, chosen - baseline)),
        ]

    rows = [["NDCG@1", "BO's best offline", "Chosen online", "Gain"]]
    rows += [["Published", "0.338 (0.001)", "0.350 (0.001)", "0.012"]] * (name == "mq2008")
    rows += [
        row("The paper's protocol", paper_bo, paper),
        row("Defaults, against the paper's BO", paper_bo, ours),
        row("Defaults, against BO in the default space", bo, ours),
        ["The same, on held-out queries", "", "", unseen],
    ]
    promoted = sum(proven for _, proven in picks)
    yield (
        jobs.table(f"Table 3, {name}", rows)
        + f"\nThe gate would promote in {promoted} of {SEEDS} runs.\n"
    )
