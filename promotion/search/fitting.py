"""Learning the Gaussian process's kernel with BoTorch. Nothing else needs torch."""

import warnings

import numpy as np
import torch
from botorch.exceptions.warnings import OptimizationWarning
from botorch.models import SingleTaskGP
from botorch.models.utils.gpytorch_modules import get_covar_module_with_dim_scaled_prior
from botorch.optim.fit import fit_gpytorch_mll_scipy
from gpytorch.mlls import ExactMarginalLogLikelihood
from threadpoolctl import ThreadpoolController

from promotion.arrays import Floats
from promotion.search.kernel import Kernel

# L-BFGS steps per fit. Each starts from the last, so they add up over a search.
FIT_STEPS = 30

_threads = ThreadpoolController()


def fit_kernel(points: Floats, targets: Floats, start: Kernel) -> Kernel:
    """Maximise the marginal likelihood, under BoTorch's priors."""
    model = SingleTaskGP(
        torch.tensor(points),
        torch.tensor(targets)[:, None],
        covar_module=get_covar_module_with_dim_scaled_prior(points.shape[1], use_rbf_kernel=False),
        outcome_transform=None,
    )
    model.covar_module.lengthscale = torch.tensor(start.lengthscales)
    model.mean_module.constant = start.mean
    model.likelihood.noise = start.noise
    likelihood = ExactMarginalLogLikelihood(model.likelihood, model)
    # These matrices are too small to gain from threads, and trials need the cores.
    with (
        _threads.limit(limits=1),
        warnings.catch_warnings(action="ignore", category=OptimizationWarning),
    ):
        result = fit_gpytorch_mll_scipy(likelihood, options={"maxiter": FIT_STEPS})
    if not np.isfinite(result.fval):
        raise ValueError("the marginal likelihood is not finite")
    return Kernel(
        model.covar_module.lengthscale.detach().numpy().ravel(),
        model.mean_module.constant.item(),
        model.likelihood.noise.item(),
    )
