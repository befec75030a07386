"""Packs a BERT's weights, learning how from made-up texts so that no data is needed."""

import logging
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from briskgate.runners.cpu.bert.families import Bert
from briskgate.runners.cpu.bert.network import BertNetwork
from briskgate.runners.cpu.bit_widths import BitWidths
from briskgate.runners.cpu.builder import Weights
from briskgate.runners.cpu.calibration import energy_shares
from briskgate.runners.cpu.network import Machine
from briskgate.runners.cpu.packing import NamedArrays, Packer
from briskgate.runners.cpu.weight_file import scratch_weights
from briskgate.runners.pooling.head import Head, normalize
from briskgate.runners.pooling.runner import Text

log = logging.getLogger(__name__)

SAMPLE_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32) * 2
LEAST_INT8_COSINE = 0.9994  # on average. Two sound roundings of MiniLM have 0.9997


def sample_texts(tokenizer_file: Path, bert: Bert) -> list[Text]:
    """Common tokens, as most low ids are, in the tokenizer's own frame of control tokens."""
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    tokenizer.no_padding()
    tokenizer.enable_truncation(min(bert.context, 2 * max(SAMPLE_LENGTHS)))
    vocab = min(bert.vocab_size, tokenizer.get_vocab_size())
    draw = np.random.default_rng(0)
    ids = [draw.integers(vocab // 15, vocab // 3, length).tolist() for length in SAMPLE_LENGTHS]
    texts = tokenizer.encode_batch(tokenizer.decode_batch(ids))
    return [Text(each.ids, []) for each in texts if each.ids]


def pack_for_int16(bert: Bert, machine: Machine) -> NamedArrays:
    return Packer(bert, BitWidths()).arrays(machine.threads)


def pack_for_int8(
    bert: Bert, machine: Machine, texts: list[Text], scratch: Path, *, may_decline: bool
) -> NamedArrays:
    """With `may_decline`, it gives the form for int16 if this model does not bear int8."""
    rows = sum(len(text.tokens) for text in texts)

    def run(weights: Weights) -> tuple[np.ndarray, BertNetwork]:
        network = BertNetwork(bert, weights, machine, bert.context, rows, keeps_inputs=True)
        return Head(["mean"], [normalize])(network.forward(texts)), network

    reference = scratch_weights(scratch, pack_for_int16(bert, machine))
    expected, network = run(reference)
    packer = Packer(bert, BitWidths(activations=8), energy_shares(network.ops, rows))
    candidate = scratch_weights(scratch, packer.arrays(machine.threads))
    cosine = (run(candidate)[0] * expected).sum(axis=1).mean()
    is_chosen = cosine >= LEAST_INT8_COSINE or not may_decline
    log.info(
        "int8 activations have a cosine of %.5f with int16, and this model will use %s",
        *(cosine, "int8" if is_chosen else "int16"),
    )
    return iter((candidate if is_chosen else reference).items())
