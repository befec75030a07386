"""Which inputs of a projection to drop, and the weights that best make up for them."""

import math

import torch
from torch import Tensor
from torch.linalg import cholesky, solve

# Both pull toward the original weights, in units of an input's own energy. Errors from earlier
# layers are mostly noise to this one, and a free fit to them only learns the calibration text.
RIDGE, MENDING_RIDGE = 0.02, 1.0
ROUNDS = 24  # of ranking, since dropping a channel makes those that resemble it matter more


def choose_and_refit(
    weights: Tensor, gram: Tensor, pull: Tensor, keep: int, importance: Tensor
) -> tuple[Tensor, Tensor]:
    """Least squares with backward elimination, as in Optimal Brain Surgeon.

    For inputs X [tokens, n] and errors E [tokens, outputs] left by `weights` [n, outputs], `gram`
    is X'X and `pull` is X'E. `importance` is the cost of losing each channel outright; an input
    past those is the bias. Returns the inputs that stay, and their weights.
    """
    channels, energies = len(importance), gram.diagonal()
    ridge = ((energies + energies.median()) / 2 + 1e-12).diag()
    inverse = torch.cholesky_inverse(cholesky(gram + RIDGE * ridge))
    cost_of_error = importance / ((energies * weights.square().sum(1))[:channels] + 1e-30)
    weights = weights + torch.cholesky_solve(pull, cholesky(gram + MENDING_RIDGE * ridge))

    kept = torch.ones(len(weights), dtype=torch.bool, device=weights.device)
    left, at_once = channels - keep, math.ceil((channels - keep) / ROUNDS)
    while left:
        errors = weights.square().sum(1) / inverse.diagonal()  # what no other input can make up
        costs = (cost_of_error * errors[:channels]).masked_fill(~kept[:channels], math.inf)
        dropped = costs.topk(min(at_once, left), largest=False).indices
        takeover = solve(inverse[dropped][:, dropped], inverse[dropped]).T
        for matrix in (weights, inverse):
            matrix.addmm_(takeover, matrix[dropped], alpha=-1)
        kept[dropped], left = False, left - len(dropped)
    return kept.nonzero()[:, 0], weights[kept]
