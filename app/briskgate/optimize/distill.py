"""Teaches a pruned model to predict as its original does."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import kl_div

from briskgate.optimize.anatomy import Anatomy
from briskgate.optimize.batches import Padded, mixed_precision, predict
from briskgate.optimize.examples import Example
from briskgate.optimize.training import Schedule, Trainer
from briskgate.progress import progress

STEP_TOKENS = 768


def distill(
    student: Any,
    teacher: Any,
    anatomy: Anatomy,
    examples: list[Example],
    tokens: int,
    learning_rate: float,
    seed: int,
) -> None:
    """Only the MLPs learn: they are what was cut."""

    def divergence(batch: Padded) -> Tensor:
        with mixed_precision(teacher):
            with torch.no_grad():
                taught = predict(teacher, batch).log_softmax(-1)
            found = predict(student, batch).log_softmax(-1)
        return kl_div(found, taught, reduction="sum", log_target=True)

    for layer in anatomy.layers_of(student):  # bfloat16 would round small updates away
        layer.get_submodule("mlp").float().requires_grad_()
    length = sum(len(example.tokens) for example in examples) / len(examples)
    batch_size = min(len(examples), math.ceil(STEP_TOKENS / length))
    steps = math.ceil(tokens / (batch_size * length))
    schedule = Schedule(steps=steps, batch_size=batch_size, learning_rate=learning_rate, seed=seed)
    trainer = Trainer(student, examples, schedule, divergence)
    with progress("Distilling", steps, "step") as bar:
        while not trainer.is_done:
            bar.set_postfix_str(f"KL {trainer.step():.3f}", refresh=False)
            bar.update()
    for layer in anatomy.layers_of(student):
        layer.get_submodule("mlp").requires_grad_(False).to(teacher.dtype)
