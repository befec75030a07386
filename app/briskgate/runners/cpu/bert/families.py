"""Maps the config and names of BERT, RoBERTa and DistilBERT onto the blocks of a decoder.

BERT normalizes after each block, and a decoder before. Those are the same norms, each one place
later, if a norm's result replaces the residual stream: the embeddings' norm opens the first layer,
and the last layer's is the final norm.
"""

from dataclasses import dataclass
from typing import NamedTuple

from briskgate.errors import UnsupportedModelError
from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.cpu.layers.attention import Attention
from briskgate.runners.cpu.layers.embedding import Embedding, Head
from briskgate.runners.cpu.layers.mlp import Mlp, activation
from briskgate.runners.cpu.model import Block, Model
from briskgate.runners.cpu.parameters import Linear, Norm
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
class Bert(Model):
    """Its head is only the final norm and the table of words."""

    family: Family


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
        return _describe(checkpoint, family)
    except KeyError as missing:
        raise UnsupportedModelError(f"a config without {missing}") from None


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
        return Linear(outputs, inputs, weight, checkpoint.tensor(f"{root}{name}.bias", outputs))

    def table(name: str, entries: int) -> Linear:
        weight = checkpoint.tensor(f"{root}embeddings.{name}_embeddings.weight", entries, hidden)
        return Linear(entries, hidden, weight)

    def block(at: str, opening_norm: Norm) -> Block:
        query, key, value, output = (
            linear(f"{at}.{name}", hidden, hidden)
            for name in (names.query, names.key, names.value, names.output)
        )
        return Block(
            Attention(
                norm=opening_norm,
                heads=heads,
                kv_heads=heads,
                head_size=hidden // heads,
                query=query,
                kv=(key, value),
                score_scale=(hidden // heads) ** -0.5,
                output=output,
            ),
            Mlp(
                norm=norm(f"{at}.{names.attention_norm}"),
                up=linear(f"{at}.{names.up}", mlp, hidden),
                activation=activation(config.get("hidden_act", "gelu")),
                down=linear(f"{at}.{names.down}", hidden, mlp),
            ),
        )

    places = [f"{names.layers}.{index}" for index in range(config["num_hidden_layers"])]
    norms = [norm("embeddings.LayerNorm"), *(norm(f"{at}.{names.mlp_norm}") for at in places)]
    positions = table("position", config["max_position_embeddings"])
    words = table("word", config["vocab_size"])
    skipped = first_position(config)
    types = None if names is DISTILBERT else table("token_type", config.get("type_vocab_size", 2))
    return Bert(
        family=family,
        context=positions.outputs - skipped,
        eps=config.get("layer_norm_eps", 1e-12),
        embedding=Embedding(
            table=words, is_tied=True, positions=positions.rows(slice(skipped, None)), types=types
        ),
        blocks=list(map(block, places, norms)),
        head=Head(norm=norms[-1], linear=words),
    )
