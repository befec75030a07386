"""From a share of the weights to a smaller model on disk, with the figures for both."""

import itertools
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from briskgate.corpus.reader import SAMPLE, read_records
from briskgate.corpus.record import Record
from briskgate.corpus.selection import split, spread_over
from briskgate.errors import StartupError
from briskgate.model_files import read_json
from briskgate.optimize.anatomy import Anatomy, count_weights, find_anatomy
from briskgate.optimize.batches import judge, pad
from briskgate.optimize.candidate import Candidate
from briskgate.optimize.distill import distill
from briskgate.optimize.examples import Encoder, Example
from briskgate.optimize.own_text import write_text
from briskgate.optimize.surgery import least_useful_layers, prune_layers
from briskgate.optimize.workbench import Workbench, write_record
from briskgate.outputs import Output
from briskgate.progress import say
from briskgate.runners.hardware import release_gpu_memory
from briskgate.runners.source import prepare

CHANNEL_STEP = 16  # widths that GPUs and our kernels both run well
HELD_OUT_SHARE, JUDGED_TOKENS = 0.1, 6000
LONGEST = 2048


@dataclass(frozen=True, kw_only=True)
class Recipe:
    ratio: float
    layers: int
    calibration_tokens: int
    distill_tokens: int
    learning_rate: float
    seed: int


@dataclass
class Stage:
    """The model at one point of the work."""

    name: str
    weights: int
    layers: int
    width: int
    perplexities: dict[str, float] = field(default_factory=dict)  # by text


def prune(
    candidate: Candidate,
    recipe: Recipe,
    records: list[Record] | None,
    held_out: list[Record] | None,
    out: Output,
) -> list[Stage]:
    """The first stage is the original, and the last is what was written."""
    source = prepare(candidate.load)
    out.spare(source.base_folder)
    anatomy = find_anatomy(read_json(Path(source.folder, "config.json")), recipe.layers)
    workbench = Workbench(source, candidate.load, copies=5 if recipe.distill_tokens else 1.5)
    encoder = Encoder(source, LONGEST)
    with workbench.advising("Try a lower --calibration-tokens, no --distill, or --device cpu."):
        model = workbench.load()
        width = _width_for(recipe, model, anatomy)
        if records is None:
            model.cpu()  # a GPU may not hold both this and the server's copy
            release_gpu_memory()
            wanted = max(recipe.calibration_tokens, recipe.distill_tokens)
            wanted += 0 if held_out else min(JUDGED_TOKENS, wanted // 8)
            can_chat = not encoder.template.is_plain
            records = write_text(candidate, wanted, recipe.seed, can_chat=can_chat)
            model.to(workbench.device)
        lessons, texts = _choose_texts(encoder, recipe, records, held_out)

        def stage(name: str) -> Stage:
            found = {text: judge(model, examples).perplexity for text, examples in texts.items()}
            say(f"{name}: perplexity {', '.join(f'{p:.2f} ({t})' for t, p in found.items())}")
            layers = len(anatomy.layers_of(model))
            return Stage(name, count_weights(model), layers, anatomy.width_of(model), found)

        stages = [stage("Original")]
        torch.manual_seed(recipe.seed)
        batches = pad(_first_tokens(lessons, recipe.calibration_tokens), model.device)
        removed = least_useful_layers(model, anatomy, batches, recipe.layers)
        prune_layers(model, anatomy, batches, width, removed)
        refitted = _round(model, workbench.stored_dtype)
        stages.append(stage("Refitted"))
        if recipe.distill_tokens:
            options = recipe.distill_tokens, recipe.learning_rate, recipe.seed
            distill(model, workbench.load(), anatomy, lessons, *options)
            _round(model, workbench.stored_dtype)
            distilled = stage("Distilled")
            if distilled.perplexities["held-out"] < stages[-1].perplexities["held-out"]:
                stages.append(distilled)
            else:
                say("Distilling did not help, and is undone. Try more text or a lower rate.")
                model.load_state_dict(refitted, strict=False)

    with out.writing() as folder:
        workbench.save(model.to(workbench.stored_dtype), folder)
        made = {"pruned_from": candidate.model, **asdict(recipe), "removed_layers": removed}
        write_record(folder, made | {"stages": list(map(asdict, stages))})
    return stages


def _width_for(recipe: Recipe, model: Any, anatomy: Anatomy) -> int:
    """The widest MLP with which at least the asked share goes."""
    layers, width, total = anatomy.layers_of(model), anatomy.width_of(model), count_weights(model)
    if recipe.layers >= len(layers):
        raise StartupError(f"--layers is {recipe.layers}, and the model has only {len(layers)}.")
    by_layers, bias = recipe.layers * count_weights(layers[0]), anatomy.narrowing_of(layers[0]).bias
    per_channel = count_weights(layers[0].get_submodule("mlp")) - (0 if bias is None else len(bias))
    per_channel = per_channel // width * (len(layers) - recipe.layers)
    if (channels := math.ceil((recipe.ratio * total - by_layers) / per_channel)) <= 0:
        return width
    if width - channels < CHANNEL_STEP:
        most = math.floor(100 * (by_layers + (width - CHANNEL_STEP) * per_channel) / total)
        raise StartupError(
            f"At most {most}% of this model can go that way. Lower --ratio, or raise --layers."
        )
    return (width - channels) // CHANNEL_STEP * CHANNEL_STEP


def _choose_texts(
    encoder: Encoder, recipe: Recipe, records: list[Record], held_out: list[Record] | None
) -> tuple[list[Example], dict[str, list[Example]]]:
    """What to learn from, every token of it; and by name, what to judge by."""
    records, own_held_out = split(records, 0 if held_out else HELD_OUT_SHARE, recipe.seed)
    if not (held_out := held_out or own_held_out):
        raise StartupError("The data is too short to hold any out. Give more, or leave out --data.")
    wanted = max(recipe.calibration_tokens, recipe.distill_tokens)
    lessons = [each.whole for each in encoder.encode_all(records[: wanted // 4], "the data")]
    if (tokens := sum(len(each.tokens) for each in lessons)) < recipe.calibration_tokens / 2:
        say(f"The data has only {tokens:,} tokens to calibrate on. More would prune better.")
    judged = encoder.encode_all(spread_over(held_out, 500), "the held-out data", with_ends=False)
    sample = [
        each for r in read_records(SAMPLE) for each in encoder.encode(r, with_ends=False) or ()
    ]
    texts = {"held-out": _first_tokens(judged, JUDGED_TOKENS), "built-in sample": sample}
    return lessons, {name: examples for name, examples in texts.items() if examples}


def _first_tokens(examples: list[Example], tokens: int) -> list[Example]:
    before = itertools.accumulate((len(each.tokens) for each in examples), initial=0)
    return [each for each, count in zip(examples, before, strict=False) if count < tokens]


@torch.no_grad()
def _round(model: Any, stored: torch.dtype) -> dict[str, torch.Tensor]:
    """So that the figures are those of the weights as they will be saved. Returns the MLPs'."""
    kept = {
        name: each.to("cpu", stored, copy=True)
        for name, each in model.named_parameters()
        if ".mlp." in name
    }
    model.load_state_dict(kept, strict=False)
    return kept
