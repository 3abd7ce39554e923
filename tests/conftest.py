import os
import random
import shutil
from collections import defaultdict

import pytest
from hypothesis import settings

from harness.environment import isolate
from harness.servers import stack_of
from infra.stack import postgres_program
from promotion_flows.environment import collect_less

isolate(os.environ)
collect_less()
# Two tests run at once, and a thread of XGBoost's that spins takes the other test's core.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

SERVERS = {"postgresql", "prefect_api", "s3"}


def pytest_itemcollected(item):
    """A test that starts a server is slow, whether a fixture or a parameter names it."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    if SERVERS & {*item.fixturenames, *(each for each in parameters if isinstance(each, str))}:
        item.add_marker("slow")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of each slow test's cases, all but a seeded sample of one are left to `make test-full`."""
    cases_by_test = defaultdict(list)
    for item in items:
        markers = {marker.name for marker in item.iter_markers()}
        if markers & {"slow", "stack"} and not markers & {"every_case", "full"}:
            cases_by_test[item.nodeid.partition("[")[0]].append(item)
    for test_name, cases in cases_by_test.items():
        sampled_case = random.Random(test_name).choice(cases)
        for case in cases:
            if case is not sampled_case:
                case.add_marker("full")


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    from promotion.registry.store import Store

    uri = f"sqlite:///{tmp_path_factory.mktemp('template')}/mlflow.db"
    (store := Store("template", uri, uri)).create()
    return store.file


@pytest.fixture
def project(tmp_path, empty_database):
    """A folder with a local store, which is copied because creating one takes seconds."""
    from harness.project import Project

    (tmp_path / ".promotion").mkdir()
    shutil.copy(empty_database, tmp_path / ".promotion")
    return Project(tmp_path)


@pytest.fixture
def live(project, monkeypatch):
    from promotion.serving import router as routers
    from tests.live import Live

    monkeypatch.setattr(routers, "FOLLOW_SECONDS", 3600)  # `look` refreshes, so tests are exact
    yield (live := Live(project))
    for router in live.routers:
        router.close()


@pytest.fixture(scope="session")
def prefect_api():
    """The address of a Prefect server that tests share."""
    from prefect.settings import get_current_settings

    from promotion_flows.temporary_server import prefect_server

    with prefect_server() as wait_until_up:
        wait_until_up()
        return get_current_settings().api.url


@pytest.fixture(scope="session")
def postgresql():
    if not postgres_program("initdb") and not os.environ.get("REQUIRE_SERVERS"):
        pytest.skip("PostgreSQL is not installed")
    with stack_of("postgres") as stack:
        yield stack.database("events")


@pytest.fixture
def growing(project):
    from tests.rolling import Growing

    return Growing(project)
