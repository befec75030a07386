"""Maps the config and names of BERT, RoBERTa and DistilBERT onto the description of a decoder.

BERT normalizes after each block, and a decoder before. Those are the same norms, each one place
later, if a norm's result replaces the residual stream: the embeddings' norm opens the first layer,
and the last layer's is the final norm.
"""

from dataclasses import dataclass
from typing import NamedTuple

from briskgate.errors import UnsupportedModelError
from briskgate.runners.checkpoint import Checkpoint, Tensor
from briskgate.runners.cpu.decoder import Decoder, Layer, Linear, Norm
from briskgate.runners.cpu.kernels.activate import FUNCTIONS
from briskgate.runners.pooling.recipe import first_position


class Names(NamedTuple):
    layers: str
    query: str
    key: str
    value: str
    output: str
    attention_norm: str
    up: str
    down: str
    mlp_norm: str


BERT = Names(
    "encoder.layer",
    *("attention.self.query", "attention.self.key", "attention.self.value"),
    *("attention.output.dense", "attention.output.LayerNorm"),
    *("intermediate.dense", "output.dense", "output.LayerNorm"),
)
DISTILBERT = Names(
    "transformer.layer",
    *("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    *("attention.out_lin", "sa_layer_norm"),
    *("ffn.lin1", "ffn.lin2", "output_layer_norm"),
)
DISTILBERT_KEYS = {
    "hidden_size": "dim",
    "intermediate_size": "hidden_dim",
    "num_attention_heads": "n_heads",
    "num_hidden_layers": "n_layers",
    "hidden_act": "activation",
}


class Family(NamedTuple):
    root: str  # of its tensors' names, in a checkpoint that has a head
    names: Names
    classifier: tuple[str, str, str]  # a projection, its activation, and the last projection


ROBERTA = Family("roberta.", BERT, ("classifier.dense", "Tanh", "classifier.out_proj"))
FAMILIES = {
    "bert": Family("bert.", BERT, ("bert.pooler.dense", "Tanh", "classifier")),
    "camembert": ROBERTA,
    "distilbert": Family("distilbert.", DISTILBERT, ("pre_classifier", "ReLU", "classifier")),
    "roberta": ROBERTA,
    "xlm-roberta": ROBERTA,
}


@dataclass(frozen=True, kw_only=True)
class Bert(Decoder):
    family: Family
    types: Tensor | None  # [types, hidden]: the embedding of each text of a pair


def describe(checkpoint: Checkpoint) -> Bert:
    config = checkpoint.config
    if not (family := FAMILIES.get(config.get("model_type", ""))):
        raise UnsupportedModelError(f"the {config.get('model_type')} architecture")
    if config.get("position_embedding_type", "absolute") != "absolute" or config.get("is_decoder"):
        raise UnsupportedModelError("this model's kind of attention")
    if config.get("quantization_config"):
        raise UnsupportedModelError("a checkpoint that is already quantized")
    if not checkpoint.shapes:
        raise UnsupportedModelError("weights that are not safetensors")
    try:
        bert = _describe(checkpoint, family)
    except KeyError as missing:
        raise UnsupportedModelError(f"a config without {missing}") from None
    if bert.activation not in FUNCTIONS:
        raise UnsupportedModelError(f"the activation {bert.activation!r}")
    return bert


def _describe(checkpoint: Checkpoint, family: Family) -> Bert:
    config = checkpoint.config
    names = family.names
    if names is DISTILBERT:
        config = config | {ours: config[theirs] for ours, theirs in DISTILBERT_KEYS.items()}
    hidden = config["hidden_size"]
    mlp = config["intermediate_size"]
    heads = config["num_attention_heads"]
    root = family.root if f"{family.root}embeddings.word_embeddings.weight" in checkpoint else ""

    def norm(name: str) -> Norm:
        parts = ("gamma", "beta") if f"{root}{name}.gamma" in checkpoint else ("weight", "bias")
        return Norm(*(checkpoint.tensor(f"{root}{name}.{part}", hidden) for part in parts))

    def linear(name: str, outputs: int, inputs: int) -> Linear:
        weight = checkpoint.tensor(f"{root}{name}.weight", outputs, inputs)
        return Linear(weight, checkpoint.tensor(f"{root}{name}.bias", outputs))

    def table(name: str, entries: int) -> Tensor:
        return checkpoint.tensor(f"{root}embeddings.{name}_embeddings.weight", entries, hidden)

    def layer(at: str, opening_norm: Norm) -> Layer:
        return Layer(
            attention_norm=opening_norm,
            query=linear(f"{at}.{names.query}", hidden, hidden),
            key=linear(f"{at}.{names.key}", hidden, hidden),
            value=linear(f"{at}.{names.value}", hidden, hidden),
            score_scale=(hidden // heads) ** -0.5,
            output=linear(f"{at}.{names.output}", hidden, hidden),
            mlp_norm=norm(f"{at}.{names.attention_norm}"),
            up=linear(f"{at}.{names.up}", mlp, hidden),
            down=linear(f"{at}.{names.down}", hidden, mlp),
        )

    places = [f"{names.layers}.{index}" for index in range(config["num_hidden_layers"])]
    norms = [norm("embeddings.LayerNorm"), *(norm(f"{at}.{names.mlp_norm}") for at in places)]
    positions = table("position", config["max_position_embeddings"])
    skipped = first_position(config)
    return Bert(
        family=family,
        vocab_size=config["vocab_size"],
        context=config["max_position_embeddings"] - skipped,
        hidden_size=hidden,
        mlp_size=mlp,
        heads=heads,
        kv_heads=heads,
        head_size=hidden // heads,
        activation=config.get("hidden_act", "gelu"),
        eps=config.get("layer_norm_eps", 1e-12),
        embedding=table("word", config["vocab_size"]),
        positions=lambda: positions()[skipped:],
        types=None
        if names is DISTILBERT
        else table("token_type", config.get("type_vocab_size", 2)),
        layers=list(map(layer, places, norms)),
        final_norm=norms[-1],
        head=None,
    )
