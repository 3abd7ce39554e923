import os
import signal

import numpy as np
import pytest

from promotion.errors import PromotionError
from promotion.search.surrogate import Surrogate, fit_here
from promotion_flows.gp import GpProcess


@pytest.mark.slow
def test_the_gp_process_fits_as_botorch_does_here_and_survives_a_failed_fit():
    points, start = np.random.default_rng(0).random((20, 3)), Surrogate(3).kernel
    targets = np.sin(4 * points[:, 0])
    with GpProcess() as process:
        with pytest.raises(ValueError, match="NaN"):
            process.fit(points, targets * np.nan, start)
        there = process.fit(points, targets, start)
    assert there.lengthscales == pytest.approx(fit_here(points, targets, start).lengthscales)


@pytest.mark.slow
def test_a_gp_process_that_dies_ends_the_run_with_a_way_on():
    with GpProcess() as process:
        os.kill(process.start().result(), signal.SIGKILL)
        with pytest.raises(PromotionError, match="run again to resume"):
            process.fit(np.eye(2), np.ones(2), Surrogate(2).kernel)
