"""Faster projections on a CPU: the same products of the same weights, in a better order."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D


def speed_up_projections(model: Any) -> None:
    for module in model.modules():
        if type(module) not in (torch.nn.Linear, Conv1D) or module.weight.device.type != "cpu":
            continue
        if isinstance(module, Conv1D):  # stored by input, half precision is ten times slower
            module.weight.data = module.weight.data.T.contiguous().T
        elif module.weight.data_ptr() % 8:  # mapped from an unpadded file: five times slower
            module.weight.data = module.weight.data.clone()
        if module.weight.dtype == torch.float32 and torch.backends.mkl.is_available():
            matrix = module.weight.T if isinstance(module, Conv1D) else module.weight
            module.forward = partial(_weights_first, matrix, module.bias)


def _weights_first(matrix: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    """For a few rows, MKL does `matrix @ x.T` up to twice as fast as `x @ matrix.T`, and it does
    two rows faster than one."""
    rows = x.reshape(-1, x.shape[-1])
    product = matrix @ (torch.cat([rows, rows]) if len(rows) == 1 else rows).T
    y = product.T[: len(rows)].contiguous().view(*x.shape[:-1], len(matrix))
    return y if bias is None else y.add_(bias)
