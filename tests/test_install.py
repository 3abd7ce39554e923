import pkgutil
import tomllib
from importlib import import_module
from pathlib import Path

import promotion
import promotion_flows
from promotion.registry.loading import load_version

ROOT = Path(__file__).parents[1]
# One needs torch, and the other runs only under Alembic.
SKIPPED = ("promotion.search.fitting", "promotion.events.migrations.env")


def test_every_module_imports():
    for package in promotion, promotion_flows:
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if module.name not in SKIPPED:
                import_module(module.name)


def test_nothing_requires_the_distribution_that_overwrites_a_users_xgboost(project):
    ours = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    winner = project.setup(search={"trials": 1}).promote().production
    load_version(project.store, winner, project.folder / "model")
    models = next(project.folder.glob("model/**/requirements.txt")).read_text().splitlines()
    for requirements in ours, models:
        assert [line[:8] for line in requirements if "xgboost" in line] in (
            ["xgboost>"],
            ["xgboost="],
        )
