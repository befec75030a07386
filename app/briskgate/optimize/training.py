"""Gradient descent over examples, for tuning and for distilling."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from briskgate.errors import StartupError
from briskgate.optimize.batches import Padded, pad
from briskgate.optimize.examples import Example

WARM_UP_SHARE = 0.1


@dataclass(frozen=True, kw_only=True)
class Schedule:
    steps: int
    batch_size: int
    learning_rate: float
    seed: int

    def rate_at(self, step: int) -> float:
        """Up, and then down to nothing, in straight lines."""
        warm_up = math.ceil(WARM_UP_SHARE * self.steps)
        share = min((step + 1) / warm_up, (self.steps - step) / (self.steps - warm_up + 1))
        return self.learning_rate * share

    def indexes_at(self, step: int, count: int) -> list[int]:
        epoch, batch = divmod(step, math.ceil(count / self.batch_size))
        order = random.Random(f"{self.seed} {epoch}").sample(range(count), count)
        return order[batch * self.batch_size :][: self.batch_size]


class Trainer:
    """Trains the parameters that require gradients. A step depends only on its number and on
    `state`, so a resumed run ends where an unbroken one would."""

    def __init__(
        self,
        model: Any,
        examples: list[Example],
        schedule: Schedule,
        summed_loss: Callable[[Padded], Tensor],
    ) -> None:
        self.steps_done = 0
        self._device, self._examples = model.device, examples
        self._schedule, self._summed_loss = schedule, summed_loss
        self._parameters = [each for each in model.parameters() if each.requires_grad]
        self._optimizer = torch.optim.AdamW(
            self._parameters, betas=(0.9, 0.98), weight_decay=0, fused=True
        )

    @property
    def is_done(self) -> bool:
        return self.steps_done == self._schedule.steps

    def step(self) -> float:
        """Returns the loss per scored token."""
        schedule, step = self._schedule, self.steps_done
        torch.manual_seed(schedule.seed * 2**24 + step)
        chosen = [self._examples[i] for i in schedule.indexes_at(step, len(self._examples))]
        tokens, total = sum(len(example.scored) for example in chosen), 0.0
        for batch in pad(chosen, self._device):
            (loss := self._summed_loss(batch) / tokens).backward()
            total += loss.item()
        if not torch.nn.utils.clip_grad_norm_(self._parameters, 1.0).isfinite():
            raise StartupError(f"Training diverged at step {step + 1}. Lower --learning-rate.")
        self._optimizer.param_groups[0]["lr"] = schedule.rate_at(step)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.steps_done += 1
        return total

    def state(self) -> dict[str, Any]:
        return {
            "steps_done": self.steps_done,
            "parameters": [each.detach() for each in self._parameters],
            "optimizer": self._optimizer.state_dict(),
        }

    @torch.no_grad()
    def restore(self, state: dict[str, Any]) -> None:
        self.steps_done = state["steps_done"]
        self._optimizer.load_state_dict(state["optimizer"])
        for parameter, saved in zip(self._parameters, state["parameters"], strict=True):
            parameter.copy_(saved)
