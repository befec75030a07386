"""The bytes that each token stands for."""

import re

import tokenizers

BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others from U+0100 up."""
    printable = [b for b in range(256) if chr(b).isprintable() and b != ord(" ")]
    others = sorted(set(range(256)) - set(printable))
    return {chr(b): b for b in printable} | {chr(256 + n): b for n, b in enumerate(others)}


BYTE_LEVEL = _byte_level_alphabet()


class Pieces:
    def __init__(self, tokenizer: tokenizers.Tokenizer, decoder_kinds: set[str]) -> None:
        self._tokenizer = tokenizer
        self._kinds = decoder_kinds
        self._count = max(tokenizer.get_vocab().values()) + 1  # a model may have spare ids
        self._added = tokenizer.get_added_tokens_decoder()
        self._known: dict[int, bytes] = {}

    def text(self, token: int) -> bytes:
        """What the token adds to a text, which for a control token is nothing."""
        return b"" if token in self._added and self._added[token].special else self.label(token)

    def label(self, token: int) -> bytes:
        """The same, but with a control token spelled out."""
        if token not in self._known:
            self._known[token] = self._spell(token)
        return self._known[token]

    def opening(self, token: int) -> bytes:
        """What it adds at the very start of a text, where SentencePiece drops its leading space."""
        piece = self.text(token)
        return piece[1:] if piece == f" {self._tokenizer.decode([token])}".encode() else piece

    def _spell(self, token: int) -> bytes:
        name = self._tokenizer.id_to_token(token) if token < self._count else None
        if name is None:
            return b""
        if "ByteFallback" in self._kinds and (byte := BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(byte[1])
        if token in self._added:
            return str(self._added[token].content).encode()
        if "ByteLevel" in self._kinds and all(char in BYTE_LEVEL for char in name):
            return bytes(BYTE_LEVEL[char] for char in name)
        if decoder := self._tokenizer.decoder:  # behind another token, so that it keeps its space
            return str(decoder.decode(["a", name]))[1:].encode()
        return f" {name}".encode()
