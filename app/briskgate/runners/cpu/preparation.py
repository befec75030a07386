"""Chooses the form of a model's weights, packs it on the first start, and maps it after that."""

import logging
from dataclasses import replace
from pathlib import Path

from briskgate.hashing import digest, source_digest
from briskgate.model_files import text_config
from briskgate.protocol import Load
from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.cpu.bit_widths import choose_bit_widths
from briskgate.runners.cpu.builder import Weights
from briskgate.runners.cpu.calibration import Calibrator
from briskgate.runners.cpu.kernels import jit
from briskgate.runners.cpu.model import Model
from briskgate.runners.cpu.network import Machine
from briskgate.runners.cpu.packing import NamedArrays, Packer
from briskgate.runners.cpu.shortlist import pack_shortlist, shortlist_bytes
from briskgate.runners.cpu.weight_file import WeightFile, open_weights, scratch_weights
from briskgate.runners.origins import Origin

log = logging.getLogger(__name__)

# Two sound roundings of SmolLM2 differ by half of this, and its int4 form by ten times as much.
MOST_INT8_DIVERGENCE = 0.005
CALIBRATION_LENGTHS = {"8bit": 16, "4bit": 96}  # of each text, in whole blocks
PACKING_SOURCES = [
    Path(__file__).parent / name
    for name in (
        "blocks.py",
        "calibration.py",
        "families",
        "kernels/blocks.py",
        "kernels/groups.py",
        "layers",
        "model.py",
        "packing.py",
        "padding.py",
        "parameters.py",
        "preparation.py",
        "rotation.py",
        "rounding.py",
        "shortlist.py",
    )
]


def prepare_weights(
    checkpoint: Checkpoint,
    model: Model,
    machine: Machine,
    cache_dir: Path,
    quantization: str,
    activations: str,
) -> WeightFile:
    widths = choose_bit_widths(model, quantization)
    is_int8 = activations == "int8" or (activations == "auto" and jit.has_byte_dot())
    is_int8 &= not widths.keeps_codes  # which have activations of their own
    widths = widths._replace(activations=8 if is_int8 else 16)
    needs_trial = is_int8 and activations == "auto" and quantization == "8bit"
    recipe = (source_digest(*PACKING_SOURCES), widths, needs_trial)

    def pack(scratch: Path) -> NamedArrays:
        if not (is_int8 or quantization == "4bit"):
            return Packer(model, widths).arrays(machine.threads)
        accurate = Packer(model, widths.uncalibrated).arrays(machine.threads)
        start = text_config(checkpoint.config).get("bos_token_id")
        calibrator = Calibrator(
            model=replace(model, mtp=None),
            reference=scratch_weights(scratch, accurate),
            machine=machine,
            start_token=start if start in range(model.vocab_size) else None,
            length=CALIBRATION_LENGTHS[quantization],
        )
        arrays = Packer(model, widths, calibrator.input_energies()).arrays(machine.threads)
        if needs_trial:
            return _unless_too_lossy(scratch_weights(scratch, arrays), calibrator)
        return arrays

    name = digest(checkpoint.digest(cache_dir), recipe)
    return open_weights(cache_dir, name, Origin(checkpoint.files, PACKING_SOURCES), pack)


def prepare_extras(
    checkpoint: Checkpoint, model: Model, served: WeightFile, load: Load, quantization: str
) -> dict[str, WeightFile]:
    """The weights that only make it faster, by what they are. Each kind has a file of its own."""
    widths = choose_bit_widths(model, quantization)
    cache_dir = Path(load.cache_dir)
    origin = Origin(checkpoint.files, PACKING_SOURCES)
    sources = source_digest(*PACKING_SOURCES)
    packings: dict[str, NamedArrays] = {}
    if model.mtp:
        packings["mtp"] = Packer(model.mtp, widths.uncalibrated).arrays(load.threads)
    if shortlist_bytes(model, widths) and not load.is_draft:
        packings["shortlist"] = pack_shortlist(served.arrays, load.threads)

    def open_extra(kind: str) -> WeightFile:
        name = digest(checkpoint.digest(cache_dir), served.digest, sources, kind)
        return open_weights(cache_dir, name, origin, lambda _: packings[kind])

    return {kind: open_extra(kind) for kind in packings}


def _unless_too_lossy(for_int8: Weights, calibrator: Calibrator) -> NamedArrays:
    divergence = calibrator.divergence(for_int8)
    is_sound = divergence <= MOST_INT8_DIVERGENCE
    log.info(
        "int8 activations differ from int16 by a KL of %.4f, and %g is allowed, so this model "
        "will use %s",
        *(divergence, MOST_INT8_DIVERGENCE, "int8" if is_sound else "int16"),
    )
    return iter((for_int8 if is_sound else calibrator.reference).items())
