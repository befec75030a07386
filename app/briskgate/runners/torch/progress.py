"""Shows that a forward pass is moving, where one can take minutes."""

import time
from collections.abc import Callable

import torch

REPORT_SECONDS = 0.5


def report_between_layers(model: torch.nn.Module, report: Callable[[], None]) -> None:
    """Calls `report` now and then during a pass, but never during a short one."""
    due = 0.0

    def on_pass(*_: object) -> None:
        nonlocal due
        due = time.monotonic() + REPORT_SECONDS

    def on_layer(*_: object) -> None:
        if time.monotonic() >= due:
            report()
            on_pass()

    model.register_forward_pre_hook(on_pass)
    for layers in model.modules():
        if isinstance(layers, torch.nn.ModuleList):
            for layer in layers:
                layer.register_forward_hook(on_layer)
