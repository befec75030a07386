"""Tokens to text, one at a time, by way of bytes."""

import codecs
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
    """The bytes that each token adds to a text."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, decoder_kinds: set[str]) -> None:
        self._tokenizer, self._kinds = tokenizer, decoder_kinds
        self._count = max(tokenizer.get_vocab().values()) + 1  # a model may have spare ids
        self._added = tokenizer.get_added_tokens_decoder()
        self._known: dict[int, bytes] = {}

    def text(self, token: int) -> bytes:
        """Nothing for a control token."""
        return b"" if token in self._added and self._added[token].special else self.label(token)

    def label(self, token: int) -> bytes:
        if token not in self._known:
            self._known[token] = self._spell(token)
        return self._known[token]

    def opening(self, token: int) -> bytes:
        """At the very start of a text, where SentencePiece drops its leading space."""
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


class Detokenizer:
    """Emits whole characters only. One that the reply's end cuts short is left out."""

    def __init__(
        self, pieces: Pieces, *, at_start: bool, spelled: frozenset[int] = frozenset()
    ) -> None:
        """`at_start` is for a prompt of control tokens alone. Those in `spelled` give text."""
        self._pieces, self._spelled = pieces, spelled
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._at_start = at_start

    def add(self, token: int) -> str:
        piece = self._pieces.label(token) if token in self._spelled else self._pieces.text(token)
        if piece and self._at_start:
            piece, self._at_start = self._pieces.opening(token), False
        return self._utf8.decode(piece)
