"""Plans the draft model, which runs in the served model's workers."""

import math
from pathlib import Path

from msgspec.structs import replace

from briskgate.errors import StartupError
from briskgate.model_files import read_json
from briskgate.protocol import Load, Plan, Source
from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.cpu import families
from briskgate.runners.cpu.kernels.kv_cache import BLOCK_TOKENS
from briskgate.runners.plan import Hardware, choose
from briskgate.runners.source import prepare
from briskgate.runners.survey import survey
from briskgate.settings.types import split_draft

DEFAULT_PRECISION = "4bit"
DRAFT_STATES = 8  # beside its KV, so that a draft with a recurrent state can always guess a few


def plan_draft(name: str, served: Load, source: Source, plan: Plan) -> Load:
    """The draft's own load, with its source and plan. Its KV holds as many tokens as the served
    model's, as far as the same number of bytes allows."""
    if plan.runner != "cpu":
        raise StartupError(
            "--draft-model needs the CPU kernels, where a guess cannot change a reply, and this "
            f"model runs on torch: {plan.reason}."
        )
    model, precision = split_draft(name)
    load = Load(
        model=model,
        cache_dir=served.cache_dir,
        device="cpu",
        quantization=precision or "auto",
        workers=served.workers,
        threads=served.threads,
        max_context=None,
        kv_bytes=plan.kv_bytes,
        step_tokens=served.step_tokens,
        max_batch=served.max_batch,
        is_draft=True,
        source=source.draft,
    )
    try:
        return _with_plan(load, source, served.max_context)
    except StartupError as error:
        raise StartupError(f"The draft model {model}: {error}") from None


def _with_plan(load: Load, served: Source, max_context: int | None) -> Load:
    source = load.source or prepare(load)
    checkpoint = Checkpoint(Path(source.folder))
    # A draft cannot change a reply, so even a GGUF file is rounded again where that halves it.
    if load.quantization == "auto" and checkpoint.gguf_type in (None, "Q8_0"):
        load = replace(load, quantization=DEFAULT_PRECISION)
    model = survey(checkpoint, load)
    if lack := model.kernels_lack:
        raise StartupError(f"A draft runs on the CPU kernels, which do not support {lack}.")
    _require_same_tokens(_ordinary_tokens(source), _ordinary_tokens(served))

    draft = families.describe(checkpoint)
    layout = draft.cache_layout
    served_layout = families.describe(Checkpoint(Path(served.folder))).cache_layout
    blocks = max(1, load.kv_bytes // max(served_layout.block_bytes, layout.block_bytes))
    load = replace(
        load,
        source=source,
        kv_bytes=blocks * layout.block_bytes + DRAFT_STATES * layout.state_bytes,
        max_context=int(min(draft.context, blocks * BLOCK_TOKENS, max_context or math.inf)),
    )
    return replace(load, plan=choose(load, model, Hardware(free_ram=0)))


def _ordinary_tokens(source: Source) -> dict[int, str | None]:
    """By id. An added token is None, since siblings often name and number those differently, and
    a wrong guess at one costs only that guess."""
    tokenizer = read_json(Path(source.tokenizer_folder) / "tokenizer.json")
    vocabulary = tokenizer.get("model", {}).get("vocab", {})
    if isinstance(vocabulary, list):  # Unigram's: [text, score] in order of id
        vocabulary = {text: id_ for id_, (text, _) in enumerate(vocabulary)}
    added = dict.fromkeys(token["id"] for token in tokenizer.get("added_tokens", []))
    return {id_: text for text, id_ in vocabulary.items()} | added


def _require_same_tokens(draft: dict[int, str | None], served: dict[int, str | None]) -> None:
    for id_ in sorted(draft.keys() | served.keys()):
        texts = [tokens.get(id_, "") for tokens in (draft, served)]
        if None not in texts and texts[0] != texts[1]:
            own, other = (repr(text) if text else "absent" for text in texts)
            raise StartupError(
                f"It has another vocabulary: token {id_} is {own}, and in the served model "
                f"{other}. Choose a smaller model of the same family."
            )
