"""What an upstream says of a model at `GET /models`."""

from typing import Any, NamedTuple

import msgspec

from briskgate.chat.messages import Json
from briskgate.hashing import digest

IGNORING_NAMES = ("llamacpp", "sglang")  # they answer with their one model, whatever is asked for


class Listing(NamedTuple):
    server: str = ""  # such as vllm, sglang, llamacpp, ollama or briskgate
    context: int | None = None
    weights: str = ""  # a digest of what tells its model from another of the same name
    most_output: int | None = None  # tokens of a reply
    takes_effort: bool = True  # else it thinks only within a budget


class _Model(msgspec.Struct):
    """No field has a type, so that one odd entry does not hide the others."""

    id: Any = None
    owned_by: Any = None
    created: Any = None
    root: Any = None  # vLLM's and SGLang's path or Hub name
    meta: Any = None  # llama.cpp's sizes
    max_model_len: Any = None  # vLLM, SGLang and Briskgate
    context_length: Any = None  # OpenRouter and Together
    context_window: Any = None  # Groq
    max_context_length: Any = None  # Mistral
    name: Any = None  # in Ollama's list of loaded models


class _Models(msgspec.Struct):
    data: list[_Model]


class _Loaded(msgspec.Struct):
    models: list[_Model]


def read_listing(body: bytes, name: str) -> Listing | None:
    """None if the model is not listed."""
    try:
        listed: _Models | list[_Model] = msgspec.json.decode(body, type=_Models | list[_Model])
    except (ValueError, RecursionError):
        return None
    models = listed if isinstance(listed, list) else listed.data
    named = [each for each in models if each.id in (name, f"{name}:latest")]
    if not named and len(models) == 1 and models[0].owned_by in IGNORING_NAMES:
        named = models
    return _describe(named[0]) if named else None


def find_entry(body: bytes, list_name: str, key: str, name: str) -> Json | None:
    """A model's own entry, or the one in a list whose `key` is its name."""
    try:
        given = msgspec.json.decode(body, type=Json)
    except (ValueError, RecursionError):
        return None
    listed = given.get(list_name)
    if not isinstance(listed, list):
        return given if key in given else None
    return next((each for each in listed if isinstance(each, dict) and each.get(key) == name), None)


def read_loaded_context(body: bytes, name: str) -> int | None:
    """From Ollama's `GET /api/ps`, which has a model only while it is loaded."""
    try:
        loaded = msgspec.json.decode(body, type=_Loaded).models
    except (ValueError, RecursionError):
        return None
    return next((_describe(m).context for m in loaded if m.name in (name, f"{name}:latest")), None)


def _describe(model: _Model) -> Listing:
    # llama.cpp's `n_ctx_train` is not used, since its server may run with far less.
    lengths = (
        *(model.max_model_len, model.context_length, model.context_window),
        model.max_context_length,
        model.meta.get("n_ctx") if isinstance(model.meta, dict) else None,
    )
    context = next((each for each in lengths if type(each) is int and 1 < each < 2**40), None)
    # Ollama lists a model as owned by its namespace, and as created when it was last pulled.
    # Other servers give the time of the call.
    owner = str(model.owned_by or "")
    namespace, _, tagged_name = str(model.id).rpartition("/")
    is_ollama = ":" in tagged_name and owner == (namespace.rpartition("/")[2] or "library")
    weights = digest(repr((model.id, model.root, model.meta, is_ollama and model.created)))
    return Listing("ollama" if is_ollama else owner, context, weights)
