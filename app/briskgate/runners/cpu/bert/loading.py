"""Loads a pooling model onto the integer kernels."""

from pathlib import Path

import numpy as np

from briskgate.hashing import digest, source_digest
from briskgate.protocol import Load, Plan, Source
from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.cpu.bert import families
from briskgate.runners.cpu.bert.families import Bert
from briskgate.runners.cpu.bert.network import BertNetwork
from briskgate.runners.cpu.bert.packing import pack_for_int8, pack_for_int16, sample_texts
from briskgate.runners.cpu.kernels import jit
from briskgate.runners.cpu.network import Machine
from briskgate.runners.cpu.packing import NamedArrays
from briskgate.runners.cpu.preparation import PACKING_SOURCES
from briskgate.runners.cpu.runner import describe_packed
from briskgate.runners.cpu.weight_file import open_weights
from briskgate.runners.origins import Origin
from briskgate.runners.pooling.head import Dense, Head
from briskgate.runners.pooling.recipe import Recipe
from briskgate.runners.pooling.runner import PoolingRunner


def load_bert(
    checkpoint: Checkpoint, recipe: Recipe, source: Source, load: Load, plan: Plan
) -> PoolingRunner:
    cache_dir = Path(load.cache_dir)
    bert = families.describe(checkpoint)
    machine = Machine.load(cache_dir, load.threads)
    activations = load.activations
    if activations == "auto" and not jit.has_byte_dot():
        activations = "int16"

    def pack(scratch: Path) -> NamedArrays:
        if activations == "int16":
            return pack_for_int16(bert, machine)
        texts = sample_texts(Path(source.tokenizer_folder, "tokenizer.json"), bert)
        return pack_for_int8(bert, machine, texts, scratch, may_decline=activations == "auto")

    code = [*PACKING_SOURCES, Path(__file__).parent]
    name = digest(checkpoint.digest(cache_dir), source_digest(*code), activations)
    packed = open_weights(cache_dir, name, Origin(checkpoint.files, code), pack)
    step_tokens = plan.step_tokens or load.step_tokens
    rows = max(step_tokens, recipe.context)
    network = BertNetwork(bert, packed.arrays, machine, recipe.context, rows)
    head = recipe.head or _classifier(checkpoint, bert)
    facts = describe_packed(checkpoint, packed, load, bert.vocab_size, recipe.context)
    return PoolingRunner(lambda texts: head(network.forward(texts)), recipe, facts, step_tokens)


def _classifier(checkpoint: Checkpoint, bert: Bert) -> Head:
    """It reads the first token's state."""
    first, activation, last = bert.family.classifier

    def dense(name: str, activation: str) -> Dense:
        outputs, *_ = checkpoint.shapes.get(f"{name}.weight", (1,))
        weight = checkpoint.tensor(f"{name}.weight", outputs, bert.hidden_size)()
        bias = checkpoint.tensor(f"{name}.bias", outputs)()
        return Dense(weight.astype(np.float32), bias.astype(np.float32), activation)

    return Head(["cls"], [dense(first, activation), dense(last, "Identity")])
