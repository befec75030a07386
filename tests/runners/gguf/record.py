"""Has llama.cpp's own programs write the files beside this one, from tiny models of ours.

`python -m tests.runners.gguf.record SOURCE_FOLDER PROGRAMS_FOLDER`
"""

import json
import lzma
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import sentencepiece
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from tests.support import mtp, tiny_models
from tests.support.families import (
    MODELS,
    STRETCH,
    rope,
)

FILES = Path(__file__).parent / "recorded"
TOKENS = [token % 260 for token in tiny_models.random_tokens(40)]  # Gemma's table is cut there
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}
SMALL_EXPERTS = {"moe_intermediate_size": 32}
LINEAR = {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
# By their names in tests/support/families.py, with what the converter or its blocks need changed.
FAMILIES = {
    "llama biased": {},
    "llama3 rope": {},
    "mixtral": {"sliding_window": None},
    "ministral3": rope("yarn", llama_4_scaling_beta=0.5, mscale=1.0, mscale_all_dim=1.0, **STRETCH),
    "smollm3": {"num_hidden_layers": 4, "no_rope_layer_interval": 4},
    "yarn": {},
    "qwen3": {},
    "qwen3_moe": SMALL_EXPERTS | {"num_experts": 4},
    "qwen3_5": LINEAR | {"attention_bias": False},
    "qwen3_5_moe": LINEAR | SMALL_EXPERTS | {"shared_expert_intermediate_size": 32},
    "gemma3": {"query_pre_attn_scalar": 20, "num_hidden_layers": 6, "layer_types": None},
    "gemma4 small": {"hidden_size_per_layer_input": 32},
    "gemma4 experts": SMALL_EXPERTS,
    "phi3": rope("default", original_max_position_embeddings=256),
    "phi4 mini": rope(
        "longrope", partial_rotary_factor=0.5, short_factor=[1, 1.5, 2, 3], long_factor=[9] * 4
    ),
    "granite": {},
    "granitemoe shared": {"shared_intermediate_size": 32, "as_published": True},
    "granite4": {"mamba_n_heads": 2, "shared_intermediate_size": 32},
    "glm4_moe": SMALL_EXPERTS | {"n_routed_experts": 4},
    "gpt_oss mxfp4": {"hidden_size": 64, "intermediate_size": 96, "swiglu_limit": 7.0},
    "lfm2": {"block_multiple_of": 32},
    "lfm2_moe": SMALL_EXPERTS | {"num_experts": 4},
    "gpt2": {"n_embd": 64, "n_head": 4, "n_ctx": 256},
}
QUANTIZED = ("Q4_K_M", "Q5_K_M", "Q4_0", "Q5_0", "Q3_K_M")
# The converter knows published tokenizers only, so it is told which kind a tiny one is.
CONVERT = """
import sys, convert_hf_to_gguf, conversion.base as base
base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
write = base.TextModel.prepare_metadata
def with_plain_vocabulary(self, *arguments, **options):
    self.set_vocab = self._set_vocab_gpt2
    write(self, *arguments, **options)
    self.gguf_writer.add_token_merges(["a b"])  # it has none, and a file must list some
base.TextModel.prepare_metadata = with_plain_vocabulary
for folder, kind in zip(sys.argv[1::2], sys.argv[2::2]):
    sys.argv = ["", folder, "--outtype", kind, "--outfile", f"{folder}.gguf"]
    sys.argv += ["--no-mtp"] * folder.endswith("qwen3_5_moe")
    convert_hf_to_gguf.main()
"""
TEXTS = [
    "Hello, world! I'm sure we'll MEET'S HelloWorld ÉcoleÉté 1234567 3.14 x²",
    "  two   spaces\n\n\ttabs \r\n trailing  ",
    "Привет, мир. Γειά σου. مرحبا بالعالم. नमस्ते दुनिया। สวัสดี 你好，世界 こんにちは 안녕 🦉👩‍🔬",
    "def f(x):\n    return x**2  # path/to/file\n",
    "the<s>the </s> the",
]


def write_family(folder, name):
    family, config = MODELS[name]
    config = config | ({} if family == "gpt2" else SIZES) | FAMILIES[name]
    tiny_models.write_model(folder, family, **config)
    logits = tiny_models.reference_logits(folder, TOKENS)
    if name == "qwen3_5":
        mtp.add_mtp(folder)
    if name == "granite4":  # as it is published
        kinds = ["mamba", "attention", "mamba"]
        tiny_models.edit_config(folder, layer_types=kinds)
    return logits


def keep(file):
    (FILES / f"{file.name}.xz").write_bytes(lzma.compress(file.read_bytes()))


def record_models(source, programs, scratch):
    logits = {name: write_family(scratch / name.replace(" ", "_"), name) for name in FAMILIES}
    np.savez_compressed(FILES / "logits.npz", **{k: v[-8:].astype("f2") for k, v in logits.items()})
    tiny_models.write_model(scratch / "wide", **WIDE, num_hidden_layers=1, tie_word_embeddings=True)
    redraw_normally(scratch / "wide")
    jobs = [each for name in FAMILIES for each in (scratch / name.replace(" ", "_"), "q8_0")]
    command = [sys.executable, "-c", CONVERT, *jobs, scratch / "wide", "f16"]
    subprocess.run(command, env={"PYTHONPATH": f"{source}:{source}/gguf-py"}, check=True)
    for folder in jobs[::2]:
        keep(folder.with_suffix(".gguf"))
    for kind in QUANTIZED:
        out = scratch / f"wide-{kind}.gguf"
        subprocess.run([programs / "llama-quantize", scratch / "wide.gguf", out, kind], check=True)
        keep(out)
    whole = scratch / "granite.gguf"
    split = [programs / "llama-gguf-split", "--split-max-tensors", "15", whole, scratch / "split"]
    subprocess.run(split, check=True)
    for part in scratch.glob("split-*"):
        keep(part)


def redraw_normally(folder):
    """So that every bit of every code is used."""
    model = tiny_models.reference_model(folder)
    with torch.no_grad():
        for weight in (each for each in model.parameters() if each.ndim == 2):
            weight.normal_(0, 0.05)
    model.save_pretrained(folder)


def record_tokens(programs, scratch):
    """Two small vocabularies, and llama.cpp's ids for each way of splitting that we know."""
    import gguf

    from briskgate.runners.gguf.vocabulary import PRE_TOKENIZERS
    from tests.runners.gguf.files import write_gguf

    lines = [*Path("benchmarks/prose.txt").read_text().splitlines(), *TEXTS * 30]
    byte_level = Tokenizer(models.BPE())
    byte_level.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=900,
        initial_alphabet=alphabet,
        special_tokens=["<s>", "</s>"],
        max_token_length=8,
    )
    byte_level.train_from_iterator(lines, trainer)
    trained = json.loads(byte_level.to_str())["model"]
    kinds = gguf.TokenType
    bpe = {
        "model": "gpt2",
        "tokens": list(trained["vocab"]),
        "token_type": [kinds.CONTROL] * 2 + [kinds.NORMAL] * (len(trained["vocab"]) - 2),
        "merges": list(map(" ".join, trained["merges"])),
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_prefix=scratch / "pieces",
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
    )
    pieces = sentencepiece.SentencePieceProcessor(str(scratch / "pieces.model"))
    ids = range(pieces.vocab_size())
    spm = {
        "model": "llama",
        "tokens": list(map(pieces.id_to_piece, ids)),
        "scores": list(map(pieces.get_score, ids)),
        "token_type": [kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.BYTE] * 256]
        + [kinds.NORMAL] * (len(ids) - 259),
    }
    cases = [("bpe", {"pre": name}) for name in PRE_TOKENIZERS]
    cases += [("spm", {}), ("spm", {"add_space_prefix": False})]
    vocabularies = {"bpe": bpe, "spm": spm}
    text = "\n".join(TEXTS)
    recorded = []
    for name, own in cases:
        keys = {f"tokenizer.ggml.{k}": v for k, v in (vocabularies[name] | own).items()}
        write_gguf(scratch / "vocabulary.gguf", {"general.architecture": "llama"} | keys)
        command = [programs / "llama-tokenize", "-m", scratch / "vocabulary.gguf", "--ids"]
        found = subprocess.check_output([*command, "--stdin", "--no-escape"], input=text.encode())
        recorded.append([name, own, json.loads(found)])
    file = scratch / "tokens.json"
    file.write_text(json.dumps({"text": text, "vocabularies": vocabularies, "cases": recorded}))
    keep(file)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        FILES.mkdir(exist_ok=True)
        record_tokens(Path(sys.argv[2]), Path(scratch))
        record_models(Path(sys.argv[1]), Path(sys.argv[2]), Path(scratch))
