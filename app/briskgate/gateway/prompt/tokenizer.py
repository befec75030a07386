"""Text to tokens, in such a way that what users write can never become a control token."""

import json
import re
import secrets
from pathlib import Path
from typing import Any

import msgspec
import tokenizers
from tokenizers import AddedToken

from briskgate.errors import StartupError
from briskgate.gateway.prompt.pieces import Pieces
from briskgate.hashing import digest
from briskgate.model_files import read_json

NAMED_TOKENS = ("bos", "eos", "unk", "pad", "sep", "cls", "mask")
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
CHARACTERS_PER_TOKEN = 8  # more than any ordinary text averages


class _Decoder(msgspec.Struct):
    type: str
    decoders: list["_Decoder"] = []

    def kinds(self) -> set[str]:
        return {self.type}.union(*(decoder.kinds() for decoder in self.decoders))


class _TokenizerFile(msgspec.Struct):
    decoder: _Decoder | None = None


class Tokenizer:
    """The inner tokenizer reads every control token as plain text, and has a secret alias for each.

    `encode` swaps control tokens for their aliases, but for those that `escape` has hidden. The
    text is still encoded in one piece, so its tokens are exactly those that the model expects.
    """

    def __init__(self, folder: Path, template: str = "") -> None:
        """The markers that `template` writes are control tokens too, special or not."""
        self.config = read_json(folder / "tokenizer_config.json", optional=True)
        named = read_json(folder / "special_tokens_map.json", optional=True) | self.config
        self.named_tokens: dict[str, str] = {
            key: token if isinstance(token, str) else token["content"]
            for key in (f"{name}_token" for name in NAMED_TOKENS)
            if (token := named.get(key))
        }
        source, self._inner = open_tokenizer(folder)
        self._add_configured_tokens()
        decoder = msgspec.json.decode(source, type=_TokenizerFile).decoder
        self.pieces = Pieces(self._inner, decoder.kinds() if decoder else set())
        self.fingerprint = digest(source, json.dumps(named))  # its numbers can pass 64 bits
        added = self._inner.get_added_tokens_decoder()
        self.added_tokens: dict[str, int] = {token.content: id_ for id_, token in added.items()}
        markers = (re.escape(token) for token in self.added_tokens if token.strip())
        self._any_added = re.compile("|".join(markers) or "(?!)")
        self._alias_control_tokens(template)

    def token_id(self, name: str) -> int | None:
        """The id of "bos_token", "eos_token" and the like."""
        token = self.named_tokens.get(name)
        return self._inner.token_to_id(token) if token else None

    def spells_added_token(self, text: str) -> bool:
        return bool(self._any_added.search(text))

    def escape(self, text: str) -> str:
        return self._controls.sub(lambda match: self._escapes[match[0]], text)

    def encode(self, text: str, *, add_special_tokens: bool, limit: int) -> list[int] | None:
        """None if the text is far beyond `limit` tokens, which is found without reading it all."""
        text = self._marks.sub(lambda match: self._swaps[match[0]], text)
        length = limit * CHARACTERS_PER_TOKEN
        while True:
            # Unlike `encode`, this call releases the GIL.
            batch = self._inner.encode_batch_fast(
                [text[:length]], add_special_tokens=add_special_tokens
            )
            if length >= len(text):
                break
            if len(batch[0]) > limit * 1.25 + 64:  # the cut itself may have added some
                return None
            length *= 2
        ids = [self._real_ids.get(id_, id_) for id_ in batch[0].ids]
        bos = self.token_id("bos_token")
        doubled = add_special_tokens and ids[:2] == [bos, bos] and batch[0].special_tokens_mask[0]
        return ids[1:] if doubled else ids

    def decode(self, ids: list[int]) -> str:
        """With control tokens spelled out."""
        return b"".join(map(self.pieces.label, ids)).decode(errors="replace")

    def _add_configured_tokens(self) -> None:
        """As transformers does, since tokenizer.json can lag behind tokenizer_config.json."""
        listed: dict[str, dict[str, Any]] = self.config.get("added_tokens_decoder", {})
        for _, token in sorted(listed.items(), key=lambda item: int(item[0])):
            flags = {flag: token[flag] for flag in TOKEN_FLAGS if flag in token}
            self._inner.add_tokens([AddedToken(token["content"], **flags)])
        added = {token.content for token in self._inner.get_added_tokens_decoder().values()}
        self._inner.add_special_tokens([t for t in self.named_tokens.values() if t not in added])

    def _alias_control_tokens(self, template: str) -> None:
        for token in self._inner.get_added_tokens_decoder().values():
            if not token.special and _is_marker(token.content, template):
                token.special = True
                self._inner.add_special_tokens([token])
        secret = f"{secrets.randbits(96):029}"  # digits pass through any template filter unchanged
        controls = {i: t for i, t in self._inner.get_added_tokens_decoder().items() if t.special}
        aliases = {id_: f"{secret}0{id_:07}" for id_ in controls}
        self._inner.add_tokens(
            [
                AddedToken(aliases[id_], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
                for id_, token in controls.items()
            ]
        )
        self._inner.encode_special_tokens = True
        self._real_ids = {self._inner.token_to_id(alias): id_ for id_, alias in aliases.items()}
        self._escapes = {token.content: f"{secret}1{id_:07}" for id_, token in controls.items()}
        self._swaps = {token.content: aliases[id_] for id_, token in controls.items()}
        self._swaps |= {escape: text for text, escape in self._escapes.items()}
        any_control = "|".join(map(re.escape, sorted(self._escapes, key=len, reverse=True)))
        self._controls = re.compile(any_control or "(?!)")
        self._marks = re.compile(rf"{self._controls.pattern}|{secret}1\d{{7}}")


def _is_marker(token: str, template: str) -> bool:
    """Vocabularies also add HTML tags and runs of spaces, which are ordinary text. A template may
    put a marker together from parts, but bars give those away."""
    is_bracketed = re.fullmatch(r"<.+>|\[.+\]", token)
    return bool(is_bracketed and (token in template or re.search(r"[|｜]", token)))


def open_tokenizer(folder: Path) -> tuple[bytes, tokenizers.Tokenizer]:
    path = folder / "tokenizer.json"
    try:
        source = path.read_bytes()
        tokenizer = tokenizers.Tokenizer.from_buffer(source)
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read {path}: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return source, tokenizer
