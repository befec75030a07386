"""Writes the folder that describes a GGUF model."""

import json
import logging
from pathlib import Path
from typing import Any

import gguf
import msgspec

from briskgate.errors import StartupError, UnsupportedModelError, first_line
from briskgate.hashing import digest, source_digest
from briskgate.runners.derived import check_seal, find_or_make, seal
from briskgate.runners.gguf import INDEX
from briskgate.runners.gguf.config import ARCHITECTURES, read_config
from briskgate.runners.gguf.header import Header, all_parts, read_header
from briskgate.runners.gguf.index import Index
from briskgate.runners.gguf.names import name_tensors
from briskgate.runners.gguf.vocabulary import Vocabulary
from briskgate.runners.origins import Origin
from briskgate.runners.stored import FLOAT_TYPES

log = logging.getLogger(__name__)

SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
TEMPLATES = {"": "chat_template.jinja", ".tool_use": "additional_chat_templates/tool_use.jinja"}
UNREADABLE_TYPES = ("Q8_1", "Q8_K", "I8", "I16", "I32", "I64")


def describe_gguf(file: Path, cache_dir: Path) -> Path:
    parts = all_parts(file.absolute())
    code = Path(__file__).parent
    stamps = [(str(part), part.stat().st_size, part.stat().st_mtime_ns) for part in parts]

    def write(folder: Path) -> None:
        log.info("Reading the header of %s, once only", file.name)
        header = read_header(parts)
        try:
            files = _files_of(header, parts)
        except UnsupportedModelError as error:
            raise StartupError(
                f"{file} has {error}, which Briskgate does not read from GGUF. Name the model's "
                "original repository, or serve the file with llama.cpp as an upstream."
            ) from None
        except (LookupError, ValueError, TypeError, ArithmeticError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
            raise StartupError(f"{file} does not describe a whole model: {problem}.") from None
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, "utf-8")
        seal(folder)

    name = f"derived/{digest(stamps, source_digest(code))}"
    return find_or_make(cache_dir, name, Origin(parts, [code]), check_seal, write)


def _files_of(header: Header, parts: list[Path]) -> dict[str, str]:
    _require_chat_model(header)
    values = header.values
    vocabulary = Vocabulary(values)
    config = read_config(header)
    index = Index(list(map(str, parts)), name_tensors(header, config))
    sampling = {ours: values.get(f"general.sampling.{key}") for key, ours in SAMPLING.items()}
    generation = sampling | {
        "do_sample": sampling["temperature"] is not None,
        "eos_token_id": vocabulary.end_tokens(),
        "suppress_tokens": values.get("tokenizer.ggml.suppress_tokens"),
    }
    config["bos_token_id"] = values.get("tokenizer.ggml.bos_token_id")
    templates = {name: values.get(f"tokenizer.chat_template{k}") for k, name in TEMPLATES.items()}
    return {name: str(text) for name, text in templates.items() if text} | {
        "config.json": json.dumps(config | _quantization(header)),
        "generation_config.json": json.dumps(generation),
        "tokenizer.json": vocabulary.tokenizer().to_str(),
        "tokenizer_config.json": json.dumps(vocabulary.named_tokens()),
        INDEX: msgspec.json.encode(index).decode(),
    }


def _require_chat_model(header: Header) -> None:
    if header.architecture not in ARCHITECTURES:
        raise UnsupportedModelError(f"the architecture {header.architecture!r}")
    if header.values.get("general.type", "model") != "model":
        raise UnsupportedModelError(f"the type {header.values['general.type']!r}")
    if header.get("pooling_type") or header.get("attention.causal") is False:
        raise UnsupportedModelError("a model that embeds or ranks")
    for key in header.values:
        if "hadamard" in key:  # its matrices are for rotated activations
            raise UnsupportedModelError(f"the key {key}")
    for name, tensor in header.tensors.items():
        if tensor.stored_as in UNREADABLE_TYPES:
            raise UnsupportedModelError(f"the tensor {name} of type {tensor.stored_as}")


def _quantization(header: Header) -> dict[str, Any]:
    if all(each.stored_as in FLOAT_TYPES for each in header.tensors.values()):
        return {}
    names = {each.value: each.name.removeprefix("MOSTLY_") for each in gguf.LlamaFileType}
    name = names.get(header.values.get("general.file_type", -1), "GGUF")
    return {"quantization_config": {"quant_method": "gguf", "file_type": name}}
