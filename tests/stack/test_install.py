import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from harness.project import Project
from harness.servers import running, wait_for
from infra.stack import tool
from tests.stack.test_rounds import YEARLY, trigger_round

pytestmark = pytest.mark.stack
ROOT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_next_to_a_users_own_flows_folder(
    project, stack, tmp_path_factory, source
):
    scratch = tmp_path_factory.mktemp(source)
    (checkout := scratch / "checkout").mkdir()
    for name in ("flows", "promotion"):
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, checkout)
    if source == "wheel":
        subprocess.run(
            [UV, "build", "--quiet", "--wheel", "--out-dir", scratch, checkout], check=True
        )
        requirement = next(scratch.glob("*.whl"))
    else:
        git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.org"]
        for arguments in ("init", "-q"), ("add", "."), ("commit", "-qm", "All"):
            subprocess.run([*git, *arguments], check=True)
        requirement = f"git+{checkout.as_uri()}"

    # The dependencies are borrowed. A path file skips the hook that points at this checkout.
    venv.create(home := scratch / "venv", symlinks=True)
    subprocess.run(
        [UV, "pip", "install", "--quiet", "--no-deps", "--python", home, requirement], check=True
    )
    next(home.glob("lib/*/site-packages")).joinpath("libraries.pth").write_text(
        sysconfig.get_path("purelib")
    )
    shutil.rmtree(checkout)
    project = Project(project.folder, home / "bin" / "promotion")
    (project.folder / "flows").mkdir()
    (project.folder / "flows" / "__init__.py").write_text("raise RuntimeError('this is not yours')")

    status, out = project.setup(name=f"direct-{source}").run("promote")
    assert (status, out["outcome"]) == (0, "promoted")
    files = project.client.list_artifacts(project.state.latest.opened.run_id)
    assert "report.html" in {file.path for file in files}

    project.setup(
        name=f"deployed-{source}",
        schedule={"round": YEARLY, "monitor": YEARLY, "work_pool": source},
    )
    runner = [project.command, "deploy", "--serve"]
    if source == "wheel":
        assert project.run("deploy")[0] == 0
        runner = [
            home / "bin" / "python",
            "-m",
            "prefect",
            "worker",
            "start",
            "--pool",
            source,
            "--install-policy=never",
        ]
    with running(runner, f"{stack.url('prefect')}/api/health", cwd=project.folder):
        trigger_round(stack, f"deployed-{source}")
        wait_for(lambda: "production" in project.aliases, 240)


def test_the_workflow_passes_actionlint():
    assert (
        subprocess.run([tool("actionlint"), *ROOT.glob(".github/workflows/*.yml")]).returncode == 0
    )


def test_the_compose_file_is_valid_and_has_no_default_passwords():
    given = {"POSTGRES_PASSWORD": "a", "S3_SECRET_KEY": "b", "CONFIG_DIR": "/config"}
    for absent in (None, *given):
        environment = {"PATH": os.defpath} | {
            name: value for name, value in given.items() if name != absent
        }
        command = [
            tool("docker-compose"),
            "-f",
            ROOT / "infra" / "compose.yaml",
            "config",
            "--quiet",
        ]
        assert (subprocess.run(command, env=environment).returncode == 0) == (absent is None)
