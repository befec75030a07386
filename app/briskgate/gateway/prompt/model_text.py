"""Reads what a model's folder says about text: its tokenizer, template, end tokens and sampling."""

from pathlib import Path

import msgspec

from briskgate.errors import StartupError
from briskgate.gateway.prompt.jinja import find_sources
from briskgate.gateway.prompt.template import ChatTemplate
from briskgate.gateway.prompt.tokenizer import Tokenizer
from briskgate.model_files import read_json
from briskgate.protocol import Sampling, Source

SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def read_text_files(source: Source, template: str | None = None) -> tuple[Tokenizer, ChatTemplate]:
    """`template` is the text of one to use in place of the model's."""
    folder = Path(source.tokenizer_folder)
    if template:
        sources = {"default": template}
    else:
        sources = find_sources(folder) or find_sources(Path(source.base_folder))
    tokenizer = Tokenizer(folder, "".join(sources.values()))
    return tokenizer, ChatTemplate(sources, tokenizer, "--chat-template" if template else folder)


def has_own_template(source: Source, base: Source) -> bool:
    own = find_sources(Path(source.tokenizer_folder))
    return bool(own) and own != find_sources(Path(base.tokenizer_folder))


def read_end_tokens(folder: Path, tokenizer: Tokenizer, template: ChatTemplate) -> list[int]:
    ends = [tokenizer.token_id("eos_token")]
    for name in ("generation_config.json", "config.json"):
        ids = read_json(folder / name, optional=True).get("eos_token_id")
        ends += ids if isinstance(ids, list) else [ids]
    found = {id_ for id_ in ends if id_ is not None}
    if format_ := template.format:
        found |= {tokenizer.added_tokens[each] for each in format_.ends}
        found -= {tokenizer.added_tokens[each] for each in format_.markers}
    return sorted(found)


def read_suppressed_tokens(folder: Path) -> list[int]:
    """Gemma 4 12B, for one, would write the token that ends an image in the midst of its text."""
    listed = read_json(folder / "generation_config.json", optional=True).get("suppress_tokens")
    try:
        return msgspec.convert(listed or [], list[int])
    except msgspec.ValidationError as error:
        raise StartupError(f"suppress_tokens in {folder} is not valid: {error}") from None


def read_default_sampling(folder: Path) -> Sampling:
    config = read_json(folder / "config.json")
    generation = read_json(folder / "generation_config.json", optional=True) or config
    given = {key: generation[key] for key in SAMPLING_DEFAULTS if generation.get(key) is not None}
    given["temperature"] = given.get("temperature", 1.0) if generation.get("do_sample") else 0.0
    try:
        return msgspec.convert(given, Sampling)
    except msgspec.ValidationError as error:
        raise StartupError(f"The generation config in {folder} is not valid: {error}") from None
