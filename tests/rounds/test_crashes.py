import random
import subprocess
import sys

import pytest

# The least number of writes to MLflow that each command makes.
WRITE_COUNTS = {"promote": 40, "rollback": 8, "refresh": 60}
SAMPLED_WRITE_COUNT = 2


def kill_at_each_write(project, command, first, step):
    """Returns the first write that the command never reached."""
    script = [sys.executable, "-m", "tests.rounds.crashing", project.folder]
    done = subprocess.run([*script, command, str(first), str(step)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return int(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("command", WRITE_COUNTS)
@pytest.mark.slow
@pytest.mark.every_case
def test_after_sigkill_the_next_run_records_one_outcome(project, command):
    step = WRITE_COUNTS[command] // SAMPLED_WRITE_COUNT
    first = random.Random(command).randrange(step)
    assert kill_at_each_write(project.configure(), command, first, step) >= WRITE_COUNTS[command]


@pytest.mark.stack
@pytest.mark.full
def test_a_refresh_that_is_killed_at_any_write_has_one_outcome(project):
    assert kill_at_each_write(project.configure(), "refresh", 0, 1) >= WRITE_COUNTS["refresh"]
