"""The files that sentence-transformers saves beside a model, as far as Briskgate runs them.

Each type lists the settings that are honoured or change no result. Any other setting or value
fails to convert, with an error that names it, so none that a later release adds is ignored.
"""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from briskgate.errors import StartupError
from briskgate.model_files import read_json

Count = Annotated[int, msgspec.Meta(ge=1)]
Saved = TypeVar("Saved")


class _Closed(msgspec.Struct, forbid_unknown_fields=True):
    pass


class Module(msgspec.Struct):
    path: str
    type: str

    @property
    def kind(self) -> str:
        """A class from a model's own code keeps its whole name, since it may compute anything."""
        is_stock = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_stock else self.type


class ModelConfig(msgspec.Struct):
    """The library itself ignores other keys here."""

    model_type: Literal["SentenceTransformer", "CrossEncoder"] = "SentenceTransformer"
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: Count | None = None


class _LoadOptions(_Closed):
    """Those that Briskgate's own settings decide."""

    trust_remote_code: Any = None
    dtype: Any = None
    torch_dtype: Any = None
    attn_implementation: Any = None


class _TokenizerOptions(_Closed):
    trust_remote_code: Any = None
    padding_side: Any = None
    model_max_length: Count | None = None


class _TextOptions(_Closed):
    padding: Any = None
    pad_to_multiple_of: Any = None
    truncation: Literal["longest_first"] | bool = True  # a request decides it
    max_length: Count | None = None


class _Processing(_Closed):
    common: _TextOptions = msgspec.field(default_factory=_TextOptions)
    text: _TextOptions = msgspec.field(default_factory=_TextOptions)
    chat_template: dict[str, Any] = {}
    audio: Any = None
    image: Any = None
    video: Any = None


class _Modality(_Closed):
    method: Literal["forward"]
    method_output_name: Literal["last_hidden_state", "logits"]
    format: Literal["auto", "flat", "structured"] = "auto"


class _Modalities(msgspec.Struct):
    """Those that a text can take. If there is `message`, it goes through the chat template."""

    text: _Modality | None = None
    message: _Modality | None = None


class TransformerConfig(_Closed):
    max_seq_length: Count | None = None
    do_lower_case: bool = False
    transformer_task: Literal[
        "feature-extraction", "sequence-classification", "text-generation"
    ] = "feature-extraction"
    modality_config: _Modalities = msgspec.field(default_factory=_Modalities)
    module_output_name: Literal["token_embeddings", "scores", "causal_logits"] = "token_embeddings"
    processing_kwargs: _Processing | None = None
    processor_kwargs: _TokenizerOptions | None = None
    model_kwargs: _LoadOptions | None = None
    config_kwargs: _LoadOptions | None = None
    tokenizer_args: _TokenizerOptions | None = None  # the older names of those three
    model_args: _LoadOptions | None = None
    config_args: _LoadOptions | None = None
    unpad_inputs: Any = None
    query_length: Any = None  # these two hold only for a text that is marked as one or the other
    document_length: Any = None
    query_expansion: None = None

    @property
    def length(self) -> int | None:
        processing = self.processing_kwargs or _Processing()
        tokenizer = self.tokenizer_args or self.processor_kwargs or _TokenizerOptions()
        lengths = (processing.common.max_length, processing.text.max_length)
        return next(filter(None, (*lengths, tokenizer.model_max_length, self.max_seq_length)), None)


class PoolingConfig(_Closed):
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True
    embedding_dimension: Any = None
    # The older form, with a flag for each mode.
    word_embedding_dimension: Any = None
    cls: bool = msgspec.field(default=False, name="pooling_mode_cls_token")
    max: bool = msgspec.field(default=False, name="pooling_mode_max_tokens")
    mean: bool = msgspec.field(default=False, name="pooling_mode_mean_tokens")
    mean_sqrt_len_tokens: bool = msgspec.field(
        default=False, name="pooling_mode_mean_sqrt_len_tokens"
    )
    weightedmean: bool = msgspec.field(default=False, name="pooling_mode_weightedmean_tokens")
    lasttoken: bool = msgspec.field(default=False, name="pooling_mode_lasttoken")


class NormalizeConfig(_Closed):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class LogitScoreConfig(_Closed):
    true_token_id: Annotated[int, msgspec.Meta(ge=0)]
    false_token_id: Annotated[int, msgspec.Meta(ge=0)] | None = None
    module_input_name: Literal["causal_logits"] = "causal_logits"


class DenseConfig(_Closed):
    in_features: Count
    out_features: Count
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding", "scores"] | None = None


def read_saved(path: Path, kind: type[Saved], *, optional: bool = True) -> Saved:
    try:
        return msgspec.convert(read_json(path, optional=optional), kind)
    except msgspec.ValidationError as error:
        raise unsupported(path, str(error)) from None


def read_modules(folder: Path) -> list[Module]:
    """Empty if it is not a folder of sentence-transformers."""
    listing = folder / "modules.json"
    if not listing.exists():
        return []
    try:
        return msgspec.json.decode(listing.read_text("utf-8-sig"), type=list[Module])
    except ValueError as error:
        raise StartupError(f"Cannot read {listing}: {error}") from None


def unsupported(path: Path, setting: str) -> StartupError:
    return StartupError(f"{path} has a setting that Briskgate does not run: {setting}")
