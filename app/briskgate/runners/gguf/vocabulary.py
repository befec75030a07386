"""A tokenizer.json that gives the ids which llama.cpp gives for a GGUF file's vocabulary."""

from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from briskgate.errors import UnsupportedModelError

SPACE = "▁"
LONGEST_PIECE = 256  # characters
CONTRACTION = r"(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])"
BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
# llama.cpp knows the case of ASCII's letters only, and takes any other letter for both.
UPPER = r"[\p{L}\p{M}&&[^a-z]]"
LOWER = r"[\p{L}\p{M}&&[^A-Z]]"
SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
# A file names up to three tokens that end a reply, and llama.cpp knows these by their text.
END_TEXTS = {
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"),
    *("<end_of_turn>", "<turn|>", "<eos>", "</s>", "<|return|>", "<|call|>"),
}


def _words(digits: str, letters: str = r"\p{L}") -> str:
    word = rf"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+"
    return rf"{CONTRACTION}|{word}|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{BLANKS}"


def _cased_words(digits: str, ending: str = "") -> str:
    shapes = (f"{UPPER}*{LOWER}+", f"{UPPER}+{LOWER}*")
    words = "|".join(rf"[^\r\n\p{{L}}\p{{N}}]?{shape}{ending}" for shape in shapes)
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{BLANKS}"


class Splitting(NamedTuple):
    """How a byte-level vocabulary cuts a text into words."""

    patterns: tuple[str, ...]
    takes_whole_words: bool = False  # one that is a token is not put together by merges
    adds_bos: bool = False  # unless the file says


ONE_DIGIT = r"\p{N}"
THREE_DIGITS = r"\p{N}{1,3}"
PRE_TOKENIZERS = {
    name: splitting
    for names, splitting in {
        "gpt-2 phi-2 olmo mpt granite-docling": Splitting((GPT2_WORDS,)),
        "smollm refact starcoder command-r exaone minerva-7b": Splitting((ONE_DIGIT, GPT2_WORDS)),
        "llama3 llama-v3 llama-bpe falcon3 lfm2": Splitting((_words(THREE_DIGITS),), True, True),
        "dbrx smaug-bpe chatglm-bpe": Splitting((_words(THREE_DIGITS),)),
        "glm4": Splitting((_words(THREE_DIGITS),), True),
        "qwen2 deepseek-r1-qwen megrez": Splitting((_words(ONE_DIGIT),)),
        "qwen35": Splitting((_words(ONE_DIGIT, r"\p{L}\p{M}"),)),
        "tekken pixtral": Splitting((_cased_words(ONE_DIGIT),), True, True),
        "gpt-4o": Splitting((_cased_words(THREE_DIGITS, f"{CONTRACTION}?"),)),
    }.items()
    for name in names.split()
}


class Vocabulary:
    def __init__(self, values: dict[str, Any]) -> None:
        prefix = "tokenizer.ggml."
        self._keys = {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)}
        self._is_phi3 = any(n in str(values.get("general.name")).lower() for n in ("phi-3", "phi3"))
        self._texts: list[str] = self._keys["tokens"]
        self._types = self._keys.get("token_type") or [TokenType.NORMAL] * len(self._texts)
        self._ids = {text: id_ for id_, text in enumerate(self._texts)}
        if self._keys["model"] == "llama":
            self._keys = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | self._keys

    def named_tokens(self) -> dict[str, str]:
        names = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
        ids = {ours: self._keys.get(f"{theirs}_token_id", -1) for ours, theirs in names.items()}
        known = range(len(self._texts))
        return {f"{name}_token": self._texts[id_] for name, id_ in ids.items() if id_ in known}

    def end_tokens(self) -> list[int]:
        stated = (self._keys.get(f"{name}_token_id") for name in ("eos", "eot", "eom"))
        known = (self._ids[text] for text in END_TEXTS & self._ids.keys())
        controls = {id_ for id_ in known if self._types[id_] == TokenType.CONTROL}
        return sorted(controls | {id_ for id_ in stated if id_ is not None})

    def tokenizer(self) -> Tokenizer:
        """Raises UnsupportedModelError."""
        model = self._keys["model"]
        adds_bos = model == "llama"
        if model == "gpt2":
            name = self._keys.get("pre", "default")
            if not (splitting := PRE_TOKENIZERS.get(name)):
                raise UnsupportedModelError(f"the pre-tokenizer {name!r}")
            tokenizer = self._byte_level(splitting)
            adds_bos = splitting.adds_bos
        elif model in ("llama", "gemma4"):
            tokenizer = self._sentencepiece(has_merges=model == "gemma4")
        else:
            raise UnsupportedModelError(f"the tokenizer {model!r}")
        tokenizer.add_tokens(
            [
                AddedToken(
                    text, special=kind in SPECIAL, normalized=False, rstrip=self._strips(text)
                )
                for text, kind in zip(self._texts, self._types, strict=True)
                if text and kind in (*SPECIAL, TokenType.USER_DEFINED)
            ]
        )
        bos = self.named_tokens().get("bos_token")
        if bos and self._keys.get("add_bos_token", adds_bos):
            special = [{"id": "bos", "ids": [self._ids[bos]], "tokens": [bos]}]
            tokenizer.post_processor = TemplateProcessing("bos $A", special_tokens=special)
        return tokenizer

    def _strips(self, text: str) -> bool:
        """Whether a token takes the white space after it with it. No file says so."""
        return self._is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>")

    def _byte_level(self, splitting: Splitting) -> Tokenizer:
        merges = self._listed_merges()
        tokenizer = Tokenizer(BPE(self._ids, merges, ignore_merges=splitting.takes_whole_words))
        if self._keys.get("normalizer.nfc"):
            tokenizer.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(each), "isolated") for each in splitting.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _sentencepiece(self, *, has_merges: bool) -> Tokenizer:
        merges = self._listed_merges() if has_merges else self._merges_by_score()
        unknown = self.named_tokens().get("unk_token")
        tokenizer = Tokenizer(BPE(self._ids, merges, unk_token=unknown, byte_fallback=True))
        has_prefix = self._keys.get("add_space_prefix", not has_merges)
        prefix = [normalizers.Prepend(SPACE)] if has_prefix else []
        tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
        if has_merges:
            tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
        steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * has_prefix)
        return tokenizer

    def _listed_merges(self) -> list[tuple[str, str]]:
        """Each is two texts with a space between them. The first may itself be a space."""
        cuts = ((merge, merge.index(" ", 1)) for merge in self._keys["merges"])
        pairs = ((merge[:at], merge[at + 1 :]) for merge, at in cuts)
        return [(a, b) for a, b in pairs if all(each in self._ids for each in (a, b, a + b))]

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins the neighbours that make the best token, and among equals the first
        pair. That has the longest left part, where a run of spaces is growing."""
        scores = self._keys["scores"]
        ranked = sorted(
            (-scores[id_], -at, text[:at], text[at:])
            for text, id_ in self._ids.items()
            if self._types[id_] == TokenType.NORMAL
            for at in range(1, min(len(text), LONGEST_PIECE))
            if text[:at] in self._ids and text[at:] in self._ids
        )
        return [(left, right) for _, _, left, right in ranked]
