"""Prunes a model from its first layer to its last.

Calibration text flows through the original and the pruned model side by side. Each MLP is refitted
to bring the pruned stream back to the original's, so it also mends what earlier cuts left.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, cross_entropy, linear, pad

from briskgate.optimize.anatomy import Anatomy
from briskgate.optimize.batches import Padded, predict
from briskgate.optimize.channels import choose_and_refit
from briskgate.progress import progress

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
PROBED_TOKENS = 4096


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
    metrics = _sensitivities(model, anatomy, _some(batches))
    layers = anatomy.layers_of(model)
    with torch.no_grad(), progress("Pruning", len(layers), "layer") as bar:
        originals, arguments = _enter(model, anatomy, batches)
        pruned = originals
        for index, (layer, its_arguments) in enumerate(zip(layers, arguments, strict=True)):
            originals = [_call(layer, *each) for each in zip(originals, its_arguments, strict=True)]
            if index not in removed:
                flows = list(zip(batches, pruned, its_arguments, originals, strict=True))
                pruned = _prune_mlp(layer, anatomy, flows, width, metrics[index])
            bar.update()
    anatomy.cut_layers(model, removed)
    setattr(model.config, anatomy.width_key, width)


def _prune_mlp(
    layer: Any,
    anatomy: Anatomy,
    flows: list[tuple[Padded, Tensor, Arguments, Tensor]],
    width: int,
    metric: Tensor,
) -> list[Tensor]:
    """A flow is a batch, its stream, the layer's other arguments, and the output to aim for."""
    narrowing = anatomy.narrowing_of(layer)
    weights, has_bias = anatomy.weight_of(narrowing).T, narrowing.bias is not None
    channels = len(weights)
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
    weights, gram, pull, metric = (t.to(where).double() for t in (weights, gram, pull, metric))
    kept, refitted = choose_and_refit(weights, gram, pull, channels, width, metric)
    kept, refitted = kept[:width].to(target.device), refitted.to(target)
    weight, bias = refitted[:width].T, refitted[width] if has_bias else None
    anatomy.cut_channels(layer, kept, weight, bias)
    return [before + linear(activations[..., kept], weight, bias) for before, activations in passes]


def _sensitivities(model: Any, anatomy: Anatomy, batches: list[Padded]) -> list[Tensor]:
    """For each layer, how much the predictions mind an error in each direction of its output: the
    Fisher information, from the gradients of labels that the model draws itself."""
    layers, size = anatomy.layers_of(model), model.config.hidden_size
    totals = [torch.zeros(size, size, device=model.device) for _ in layers]
    outputs: list[Tensor] = []
    hooks = [
        layer.register_forward_hook(lambda _, __, out: outputs.append(out.requires_grad_()))
        for layer in layers
    ]
    for batch in batches:
        logits = predict(model, batch)
        labels = torch.multinomial(logits.detach().softmax(-1), 1)[:, 0]
        gradients = torch.autograd.grad(cross_entropy(logits, labels, reduction="sum"), outputs)
        for total, gradient in zip(totals, gradients, strict=True):
            rows = gradient[batch.is_real].float()
            total.addmm_(rows.T, rows)
        outputs.clear()
    for hook in hooks:
        hook.remove()
    return totals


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
    output: Tensor = layer(stream, *arguments[0], **arguments[1])
    return output


def _some(batches: list[Padded]) -> list[Padded]:
    tokens = sum(batch.tokens.numel() for batch in batches)
    return batches[:: max(1, tokens // PROBED_TOKENS)]
