import sys

import numpy as np
import pytest

from harness.project import Project
from promotion.models.own_reward import load_reward
from promotion.online.rewards import Truth

LAYOUTS = {
    "module": {"money.py": "def profit(y, p):\n    return y * VALUE\n"},
    "package": {
        "money/__init__.py": "from .rates import RATE\ndef profit(y, p):\n    return y * RATE\n",
        "money/rates.py": "RATE = VALUE\n",
    },
    "sibling": {
        "money.py": "from rates import RATE\ndef profit(y, p):\n    return y * RATE\n",
        "rates.py": "RATE = VALUE\n",
    },
    "late import": {
        "money.py": "def profit(y, p):\n    import rates\n    return y * rates.RATE\n",
        "rates.py": "RATE = VALUE\n",
    },
}


def reward_in(folder, files, value):
    for name, code in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(code.replace("VALUE", str(value)))
    online = {"reward": "money:profit", "reward_range": [0, 99]}
    return load_reward(Project(folder).configure("regression", online=online).config, None)


def earned(reward):
    return reward.earned(np.zeros((1, 1)), Truth(np.ones(1), np.zeros(1, int))).item()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_config_gets_the_code_that_lies_beside_it(tmp_path, layout):
    rewards = [reward_in(tmp_path / str(value), LAYOUTS[layout], value) for value in (1, 2)]
    assert [earned(reward) for reward in rewards * 2] == [1, 2, 1, 2]


def test_an_edit_is_seen_and_the_programs_own_module_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "money", np)
    assert [earned(reward_in(tmp_path, LAYOUTS["module"], value)) for value in (1, 22)] == [1, 22]
    assert sys.modules["money"] is np
