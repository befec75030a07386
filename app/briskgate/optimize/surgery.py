"""Prunes a model from its first layer to its last.

Calibration text flows through the original and the pruned model side by side. Each MLP is refitted
to bring the pruned stream back to the original's, so it also mends what earlier cuts left.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import grad
from torch.nn.functional import cosine_similarity, cross_entropy, linear, pad

from briskgate.optimize.anatomy import Anatomy
from briskgate.optimize.batches import Padded, mixed_precision, predict
from briskgate.optimize.channels import choose_and_refit
from briskgate.progress import progress

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
PROBED_TOKENS = 16_000


@torch.no_grad()
def least_useful_layers(
    model: Any, anatomy: Anatomy, batches: list[Padded], count: int
) -> list[int]:
    """Those that turn the stream least."""
    if not count:
        return []
    streams, arguments = _enter(model, anatomy, batches := _some(batches))
    likeness = []
    for layer, its_arguments in zip(anatomy.layers_of(model), arguments, strict=True):
        outputs = [_call(layer, *each) for each in zip(streams, its_arguments, strict=True)]
        pairs = zip(streams, outputs, batches, strict=True)
        likeness.append(sum(cosine_similarity(x, y, dim=-1)[b.is_real].sum() for x, y, b in pairs))
        streams = outputs
    return sorted(torch.tensor(likeness).topk(count).indices.tolist())


def prune_layers(
    model: Any, anatomy: Anatomy, batches: list[Padded], width: int, removed: list[int]
) -> None:
    importances = _importances(model, anatomy, _some(batches))
    layers = anatomy.layers_of(model)
    with torch.no_grad(), progress("Pruning", len(layers), "layer") as bar:
        originals, arguments = _enter(model, anatomy, batches)
        pruned = originals
        for index, (layer, its_arguments) in enumerate(zip(layers, arguments, strict=True)):
            originals = [_call(layer, *each) for each in zip(originals, its_arguments, strict=True)]
            if index not in removed:
                flows = list(zip(batches, pruned, its_arguments, originals, strict=True))
                pruned = _prune_mlp(layer, anatomy, flows, width, importances[index])
            bar.update()
    anatomy.cut_layers(model, removed)
    setattr(model.config, anatomy.width_key, width)


def _prune_mlp(
    layer: Any,
    anatomy: Anatomy,
    flows: list[tuple[Padded, Tensor, Arguments, Tensor]],
    width: int,
    importance: Tensor,
) -> list[Tensor]:
    """A flow is a batch, its stream, the layer's other arguments, and the output to aim for."""
    narrowing = anatomy.narrowing_of(layer)
    weights, has_bias = anatomy.weight_of(narrowing).T, narrowing.bias is not None
    weights = torch.cat([weights, narrowing.bias[None]]) if has_bias else weights
    gram = weights.new_zeros(len(weights), len(weights), dtype=torch.float32)
    pull, seen, passes = torch.zeros_like(weights, dtype=torch.float32), [], []
    with narrowing.register_forward_hook(lambda _, inputs, out: seen.append((inputs[0], out))):
        for batch, stream, arguments, target in flows:
            output, (activations, added) = _call(layer, stream, arguments), seen.pop()
            passes.append((output - added, activations))
            # What follows normalizes the stream, so an error counts relative to its token's size.
            scale = 1 / target[batch.is_real].float().norm(dim=1, keepdim=True).clamp(min=1e-6)
            inputs = pad(activations[batch.is_real], (0, has_bias), value=1) * scale
            gram.addmm_(inputs.T, inputs)
            pull.addmm_(inputs.T, (target - output)[batch.is_real] * scale)

    where = "cpu" if gram.device.type == "mps" else gram.device  # which has no float64
    weights, gram, pull, importance = (
        t.to(where).double() for t in (weights, gram, pull, importance)
    )
    kept, refitted = choose_and_refit(weights, gram, pull, width, importance)
    kept, refitted = kept[:width].to(target.device), refitted.to(target)
    weight, bias = refitted[:width].T, refitted[width] if has_bias else None
    anatomy.cut_channels(layer, kept, weight, bias)
    with mixed_precision(layer):
        return [before + linear(inputs[..., kept], weight, bias) for before, inputs in passes]


def _importances(model: Any, anatomy: Anatomy, batches: list[Padded]) -> list[Tensor]:
    """For each layer and channel, what the loss would gain without it, to second order: the sum
    over tokens of (activation x its gradient) squared. The labels are drawn from the model, or
    the text that it predicts worst would decide."""
    projections = list(map(anatomy.narrowing_of, anatomy.layers_of(model)))
    totals = [torch.zeros(anatomy.width_of(model), device=model.device) for _ in projections]
    seen: list[Tensor] = []
    hooks = [
        each.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].requires_grad_()))
        for each in projections
    ]
    with progress("Ranking channels", len(batches), "batch") as bar:
        for batch in batches:
            with mixed_precision(model):
                logits = predict(model, batch)
            loss = cross_entropy(logits, _draw(logits.detach()), reduction="sum")
            for total, values, slopes in zip(totals, seen, grad(loss, seen), strict=True):
                total += (values.detach() * slopes).float().square().sum((0, 1))
            seen.clear()
            bar.update()
    for hook in hooks:
        hook.remove()
    return totals


def _draw(logits: Tensor) -> Tensor:
    """Several times faster than torch.multinomial, which draws a number for every entry."""
    ends = logits.softmax(-1).cumsum(-1)
    return torch.searchsorted(ends, torch.rand_like(ends[:, -1:]) * ends[:, -1:])[:, 0]


def _enter(
    model: Any, anatomy: Anatomy, batches: list[Padded]
) -> tuple[list[Tensor], list[list[Arguments]]]:
    """Each batch's stream before the first layer, and for each layer and batch, the masks and
    positions that the model would call it with."""
    layers, streams = anatomy.layers_of(model), []
    arguments: list[list[Arguments]] = [[] for _ in layers]

    def stand_in(index: int, stream: Tensor, *positional: Any, **named: Any) -> Tensor:
        if index == 0:
            streams.append(stream)
        arguments[index].append((positional, named))
        return stream

    for index, layer in enumerate(layers):
        layer.forward = partial(stand_in, index)
    for batch in batches:
        mask = torch.ones_like(batch.tokens)
        model.base_model(input_ids=batch.tokens, attention_mask=mask, use_cache=False)
    for layer in layers:
        del layer.forward
    return streams, arguments


def _call(layer: Any, stream: Tensor, arguments: Arguments) -> Tensor:
    with mixed_precision(layer):
        output: Tensor = layer(stream, *arguments[0], **arguments[1])
    return output


def _some(batches: list[Padded]) -> list[Padded]:
    tokens = sum(batch.tokens.numel() for batch in batches)
    return batches[:: max(1, tokens // PROBED_TOKENS)]
