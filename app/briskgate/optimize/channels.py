"""Which inputs of a projection to drop, and the weights that best make up for them."""

import math

import torch
from torch import Tensor

RIDGE = 0.01  # pulls toward the original weights, where calibration says little
ROUNDS = 64  # of ranking, since dropping a channel makes those that resemble it matter more


def choose_and_refit(
    weights: Tensor, gram: Tensor, pull: Tensor, channels: int, keep: int, metric: Tensor
) -> tuple[Tensor, Tensor]:
    """Least squares with backward elimination, as in Optimal Brain Surgeon.

    For inputs X [tokens, n] and errors E [tokens, outputs] left by `weights` [n, outputs], `gram`
    is X'X and `pull` is X'E. The first `channels` inputs can be dropped, and a last may be the
    bias. An error e costs e' `metric` e. Returns the inputs that stay, and their weights.
    """
    energies = gram.diagonal()
    ridge = RIDGE * (energies + energies.median()) / 2 + 1e-12
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram + ridge.diag()))
    weights = weights + inverse @ pull
    kept = torch.ones(len(weights), dtype=torch.bool, device=weights.device)
    left, at_once = channels - keep, math.ceil((channels - keep) / ROUNDS)
    weighed = weights @ metric
    while left:
        costs = (weighed * weights).sum(1) / inverse.diagonal()
        costs = costs.masked_fill(~kept, math.inf)[:channels]
        dropped = costs.topk(min(at_once, left), largest=False).indices
        takeover = torch.linalg.solve(inverse[dropped][:, dropped], inverse[dropped]).T
        for matrix in (weights, weighed, inverse):
            matrix.addmm_(takeover, matrix[dropped], alpha=-1)
        kept[dropped], left = False, left - len(dropped)
    return kept.nonzero()[:, 0], weights[kept]
