"""Small tokenizers of the two kinds that real models use."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

CONTROLS = ["<|end|>", "<|system|>", "<|user|>", "<|assistant|>", "<|reply|>"]
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|reply|>{% endif %}"
)


def save(tokenizer, folder, **config):
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return tokenizer


def write_byte_level(folder, words=(), **config):
    """The control tokens, one token per byte, then `words`."""
    pieces = [*CONTROLS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in words])
    return save(tokenizer, folder, **{"eos_token": "<|end|>", "chat_template": TEMPLATE, **config})


def write_sentencepiece(folder, **config):
    """As Llama 2's: spaces are marks, unknown characters fall back to bytes, and BOS is added."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a"), ("▁", "▁"), ("i", "n")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁abcdefghijklmnopqrstuvwxyz", *map("".join, merges)]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    return save(tokenizer, folder, bos_token="<s>", eos_token="</s>", **config)
