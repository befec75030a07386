"""Reads what a model is for, and how it pools, from the files that sentence-transformers writes."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from briskgate.errors import StartupError
from briskgate.model_files import read_json
from briskgate.protocol import Task, TextFormat
from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.context import stated_context
from briskgate.runners.pooling.head import ACTIVATIONS, MODES, Dense, Head, Transform, normalize
from briskgate.runners.pooling.saved import (
    DenseConfig,
    LogitScoreConfig,
    ModelConfig,
    Module,
    NormalizeConfig,
    PoolingConfig,
    TransformerConfig,
    read_modules,
    read_saved,
    unsupported,
)

log = logging.getLogger(__name__)

# These number their positions from one past the padding token's id.
OFFSET_FAMILIES = ("roberta", "xlm-roberta", "camembert", "mpnet")
ENCODER_FAMILIES = ("bert", "distilbert", "electra", "modernbert", "deberta-v2", *OFFSET_FAMILIES)
MODEL_CONFIG = "config_sentence_transformers.json"
# Options of apply_chat_template that are no variables of the template.
TEMPLATE_OPTIONS = {
    *("chat_template", "continue_final_message", "documents", "tools"),
    *("max_length", "padding", "restore_suffix", "truncation"),
}


class Recipe(NamedTuple):
    head: Head | None  # None for a classifier, whose head is among its weights
    context: int
    text_format: TextFormat
    # Of a language model that ranks: the token for yes, after any for no, whose logits it gives.
    score_tokens: tuple[int, ...] = ()

    @property
    def is_normalized(self) -> bool:
        head = self.head
        return bool(head and list(head.layers[-1:]) == [normalize] and not head.dimensions)


def find_task(folder: Path, config: dict[str, Any]) -> Task:
    classes = " ".join(config.get("architectures") or ())
    modules = read_modules(folder)
    if "ForSequenceClassification" in classes or (modules and _is_cross_encoder(folder)):
        return "rerank"
    is_encoder = config.get("model_type") in ENCODER_FAMILIES and not config.get("is_decoder")
    return "embed" if is_encoder or modules or "ForMaskedLM" in classes else "generate"


def first_position(config: dict[str, Any]) -> int:
    is_offset = config.get("model_type") in OFFSET_FAMILIES
    return int(config.get("pad_token_id", 1)) + 1 if is_offset else 0


def read_recipe(checkpoint: Checkpoint, task: Task, max_context: int | None) -> Recipe:
    """`max_context` can only shorten it, since one flag is often set for a chat model beside it."""
    folder = checkpoint.folder
    # Early releases named this file after the architecture.
    usual = folder / "sentence_bert_config.json"
    own_path = (
        usual if usual.exists() else min(folder.glob("sentence_*_config.json"), default=usual)
    )
    own = read_saved(own_path, TransformerConfig)
    settings = read_saved(folder / MODEL_CONFIG, ModelConfig)
    tokenizer = read_json(folder / "tokenizer_config.json", optional=True)
    positions = stated_context(checkpoint.config) - first_position(checkpoint.config)
    trained = own.length or tokenizer.get("model_max_length")
    context = int(min(filter(None, (positions, trained, max_context))))
    text_format = _text_format(own_path, own, _default_prompt(folder, settings))

    modules = read_modules(folder)
    if modules and modules[0].path:
        raise unsupported(folder / "modules.json", f"a Transformer in {modules[0].path}")
    if (folder / "adapter_config.json").exists():
        raise unmerged_adapter(folder)
    is_cross_encoder = settings.model_type == "CrossEncoder"
    if task == "rerank" and [each.kind for each in modules] == ["Transformer", "LogitScore"]:
        tokens = _read_score_tokens(folder / modules[1].path / "config.json", checkpoint)
        return Recipe(None, context, text_format, tokens)
    if (
        task == "rerank"
        and not modules
        and "ForCausalLM" in str(checkpoint.config.get("architectures"))
    ):
        raise StartupError(
            f"{folder} is a language model with no modules.json to say which tokens it ranks by. "
            "Load it as a CrossEncoder of sentence-transformers, and serve what that saves."
        )
    # A classifier may still have the modules of the embedding model that it was tuned from.
    has_own_head = is_cross_encoder and [each.kind for each in modules] not in ([], ["Transformer"])
    if task == "rerank" and not has_own_head:
        if len(labels := checkpoint.config.get("id2label") or ()) > 2:
            raise StartupError(
                f"This model has {len(labels)} classes, so it gives no score to rank by."
            )
        return Recipe(None, context, text_format)
    if not modules:
        log.warning("%s has no modules.json, so a vector is the mean of its tokens' states", folder)
        return Recipe(Head(["mean"]), context, text_format)
    if task == "embed" and is_cross_encoder:
        raise StartupError(f"{folder} holds a CrossEncoder, which cannot embed.")
    head = _read_head(folder, modules, text_format)
    if task == "rerank" and not _gives_score(head):
        raise StartupError(f"The modules in {folder} end in no score to rank by.")
    return Recipe(head._replace(dimensions=settings.truncate_dim), context, text_format)


def unmerged_adapter(adapter: Path) -> StartupError:
    return StartupError(
        f"{adapter} has an adapter for a model that embeds or ranks, which Briskgate does not "
        "merge. Merge it with peft, and serve the saved model."
    )


def _is_cross_encoder(folder: Path) -> bool:
    return read_json(folder / MODEL_CONFIG, optional=True).get("model_type") == "CrossEncoder"


def _read_score_tokens(path: Path, checkpoint: Checkpoint) -> tuple[int, ...]:
    config = read_saved(path, LogitScoreConfig, optional=False)
    ids = tuple(each for each in (config.false_token_id, config.true_token_id) if each is not None)
    if max(ids) >= checkpoint.config.get("vocab_size", max(ids) + 1):
        raise StartupError(f"{path} names the token {max(ids)}, which the model does not have.")
    return ids


def _gives_score(head: Head) -> bool:
    last = head.layers[-1] if head.layers else None
    return isinstance(last, Dense) and len(last.weight) <= 2


def _default_prompt(folder: Path, settings: ModelConfig) -> str:
    prompts = {"query": "", "document": "", **(settings.prompts or {})}
    if (name := settings.default_prompt_name) is None:
        return ""
    if name not in prompts:
        raise StartupError(f"{folder / MODEL_CONFIG} lacks its default_prompt_name, {name!r}.")
    return prompts[name] or ""


def _text_format(path: Path, own: TransformerConfig, prompt: str) -> TextFormat:
    """A tokenizer's chat template counts only if the model was saved as one that takes messages."""
    if not (message := own.modality_config.message):
        return TextFormat(prompt=prompt, lowercases=own.do_lower_case)
    variables = own.processing_kwargs.chat_template if own.processing_kwargs else {}
    for option in sorted(TEMPLATE_OPTIONS & variables.keys()):
        raise unsupported(path, f"processing_kwargs.chat_template.{option}")
    if own.do_lower_case:
        raise unsupported(path, "do_lower_case with a chat template")
    return TextFormat(prompt=prompt, messages=message.format, template_variables=variables)


def _read_head(folder: Path, modules: list[Module], text_format: TextFormat) -> Head:
    kinds = [module.kind for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize"}:
        raise StartupError(
            f"{folder / 'modules.json'} lists {', '.join(kinds)}. Briskgate runs a Transformer and "
            "a Pooling, with any Dense and Normalize after them."
        )
    layers = [
        (_read_dense if module.kind == "Dense" else _read_normalize)(folder / module.path)
        for module in modules[2:]
    ]
    return Head(_read_modes(folder / modules[1].path / "config.json", text_format), layers)


def _read_modes(path: Path, text_format: TextFormat) -> list[str]:
    config = read_saved(path, PoolingConfig, optional=False)
    given = config.pooling_mode or [mode for mode in MODES if getattr(config, mode)] or "mean"
    modes = [given] if isinstance(given, str) else given
    for mode in set(modes) - MODES.keys():
        raise StartupError(f"{path} has the unknown pooling mode {mode!r}.")
    # Within a chat template, the library pools over the prompt whatever this says.
    if text_format.prompt and not (config.include_prompt or text_format.messages):
        raise unsupported(path, "include_prompt is false, and the model has a default prompt")
    return modes


def _read_normalize(folder: Path) -> Transform:
    read_saved(folder / "config.json", NormalizeConfig)
    return normalize


def _read_dense(folder: Path) -> Transform:
    path = folder / "config.json"
    config = read_saved(path, DenseConfig, optional=False)
    activation = config.activation_function.rpartition(".")[2]
    if activation not in ACTIVATIONS or not config.activation_function.startswith("torch."):
        raise unsupported(path, f"activation_function is {config.activation_function}")
    if config.use_residual:
        raise unsupported(path, "use_residual")
    checkpoint = Checkpoint(folder)
    if not checkpoint.shapes:
        raise StartupError(f"{folder} should have its weights in safetensors.")
    outputs = config.out_features
    weight = checkpoint.tensor("linear.weight", outputs, config.in_features)()
    bias = checkpoint.tensor("linear.bias", outputs)() if config.bias else [0] * outputs
    return Dense(np.array(weight, np.float32), np.array(bias, np.float32), activation)
