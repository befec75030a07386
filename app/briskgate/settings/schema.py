"""Every setting. Flags win over BRISKGATE_* variables, which win over the config file."""

from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import platformdirs
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    PrivateAttr,
    SecretStr,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from briskgate.protocol import Task
from briskgate.settings.early_stop import EarlyStop
from briskgate.settings.keys import Key, parse_key
from briskgate.settings.sampling import DefaultSampling
from briskgate.settings.types import (
    DEFAULT_TENANT,
    Amount,
    BaseUrl,
    DefaultRules,
    Device,
    File,
    Folder,
    Grant,
    HeaderName,
    HttpUrl,
    Name,
    Origin,
    Rate,
    SamplingSetting,
    Seconds,
    SecretText,
    TemplateText,
    TrustedUrl,
    VariablesSetting,
    by_tenant,
    models_by_tenant,
)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_SEMANTIC_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_SEMANTIC_THRESHOLD = 0.85
SECRETS = ("api_key", "admin_key", "redis_url", "cache_redis_url", "upstreams", "otlp_endpoint")
LIMITS = (  # each a list of [TENANT:]NUMBER
    *("requests_per_minute", "tokens_per_minute", "tokens_per_day"),
    *("spend_per_day", "spend_per_month", "history_quota_mb"),
)
OIDC = ("oidc_issuer", "oidc_audience", "oidc_tenant_claim")
MEGABYTE = 2**20
MAX_PRICE = 10**6
# With these, a client could make OpenRouter, LiteLLM or SGLang use another model, address or key.
REDIRECTING_FIELDS = (
    *("models", "route", "provider", "preset", "lora_path", "deployment_id", "model_id"),
    *("fallbacks", "context_window_fallbacks", "content_policy_fallbacks", "model_list"),
    *("custom_llm_provider", "user_config", "api_base", "base_url", "api_version"),
    *("api_key", "headers", "extra_headers"),
)


class ModelOptions(BaseModel):
    """What can be set for all models, and in the config file for each."""

    model_config = ConfigDict(
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        extra="forbid",
        frozen=True,
    )

    device: Device = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """auto, float32, bfloat16 or float16."""
    quantization: Literal["auto", "none", "8bit", "4bit"] = "auto"
    """auto, none, 8bit or 4bit."""
    activations: Literal["auto", "int8", "int16"] = "auto"
    """Of the CPU kernels at 8bit. auto is int8 where that is faster and the model bears it."""
    trust_remote_code: bool = False
    """Let a model run Python code from its own repository."""
    workers: int = Field(default=1, ge=1, le=256)
    """Worker processes per model. On the CPU kernels they share one copy of the weights."""
    threads: int | None = Field(default=None, ge=1, le=256)
    """Threads per worker. By default the workers share the allowed cores, up to 8 each."""
    max_context: int | None = Field(default=None, ge=2)
    """Tokens of prompt and reply together. By default the model's own limit."""
    max_prompt_tokens: int | None = Field(default=None, ge=1)
    """A longer chat loses its oldest turns. By default the context less room for the reply."""
    system_prompt: str | None = None
    """For chats that bring none. It is computed at load."""
    chat_template: TemplateText | None = None
    """A Jinja file, or its text, in place of the model's own chat template."""
    chat_template_kwargs: Annotated[VariablesSetting, NoDecode] = {}
    """Default variables for the template, as JSON: {"enable_thinking": false}."""
    tool_triage: bool = True
    """First ask a model that is poor at choosing whether a question needs a tool."""
    sampling: Annotated[SamplingSetting, NoDecode] = DefaultSampling()
    """Default sampling fields, as JSON: {"temperature": 0.3}. They lie over the model's own."""
    early_stop: Annotated[DefaultRules, NoDecode] = None
    """Default rules, as JSON: {"sentences": 3, "repetition": true}."""
    cache_sampled: bool = False
    """Cache sampled replies too, so that a repeated question gets the same answer."""
    cache_matching: Literal["exact", "loose", "semantic"] = "exact"
    """exact; loose, to ignore case and spacing in questions; or semantic, to match rewordings."""
    semantic_threshold: float = Field(default=DEFAULT_SEMANTIC_THRESHOLD, gt=0, le=1)
    """The least cosine of a semantic hit. `briskgate replay` helps to choose one."""
    kv_cache_mb: float = Field(default=1024, gt=0, le=2**22)
    """KV cache per worker. On a CPU, memory is taken as it fills. Unset, it grows to suit a GPU."""
    step_tokens: int = Field(default=128, ge=1, le=8192)
    """The most tokens computed in a step. Unset, it grows to suit a GPU."""
    step_ms: float = Field(default=40, gt=0)
    """About how long reading prompts may hold up running streams in each step."""
    speculation: bool = True
    """Guess tokens from earlier text and check several in a step. Replies stay the same."""
    draft_model: Name | None = None
    """NAME[:8bit|:4bit]: a small model with the same vocabulary, to guess tokens with."""
    draft_index_mb: float = Field(default=32, ge=0, le=2**16)
    """Each worker's index of earlier replies to guess from, split among tenants; 0 is none."""
    max_batch: int = Field(default=64, ge=1)
    """Sequences that a worker runs at once; at most --step-tokens are."""
    max_queue: int = Field(default=256, ge=0)
    """Sequences per model that may wait beyond those. More get 429."""
    latency_target_ms: float | None = Field(default=None, gt=0)
    """A request that would wait longer for its first token gets the fallback, or 429."""
    p95_target_ms: float | None = Field(default=None, gt=0)
    """The first token's target in dashboards and alerts. By default the latency target, or 500."""
    step_timeout: float = Field(default=120, ge=2)
    """Seconds for which a busy worker or upstream may be silent."""
    lazy: bool = False
    """Load a model on first use, and unload it when it is idle or its memory is needed."""
    idle_timeout: float = Field(default=600, ge=0)
    """Seconds of idleness after which a lazy model unloads; 0 is never."""

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_stray_booleans(cls, value: object, info: ValidationInfo) -> object:
        """YAML reads yes and off as booleans, which would pass for the numbers 1 and 0."""
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and annotation not in (bool, EarlyStop | None):
            hint = "; use none" if info.field_name == "quantization" and not value else ""
            raise ValueError(f"this is not a yes-or-no setting{hint}")
        return value


class UpstreamEntry(BaseModel):
    """An item of a model's `upstreams`, or just its URL."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    url: BaseUrl
    api: str = Field(default="openai", pattern=r"^[a-z_]+$")
    model: Name | None = None
    weight: float | None = Field(default=None, ge=0, le=10**9, strict=True)
    cache_breakpoints: bool = True
    api_key_env: str | None = Field(default=None, pattern=r"^[A-Z_][A-Z0-9_]*$")
    api_key_file: File | None = None
    headers: dict[HeaderName, SecretText] = {}
    query: dict[str, SecretText] = {}
    drop: list[Name] = list(REDIRECTING_FIELDS)
    _filed_key: SecretStr | None = PrivateAttr(None)

    @property
    def filed_key(self) -> str | None:
        """What its `api_key_file` held. An entry whose key has changed is not equal to the old."""
        return self._filed_key.get_secret_value() if self._filed_key else None

    def with_filed_key(self, key: str) -> "UpstreamEntry":
        entry = self.model_copy()
        entry._filed_key = SecretStr(key)
        return entry

    @model_validator(mode="before")
    @classmethod
    def _from_url(cls, given: object) -> object:
        return {"url": given} if isinstance(given, str) else given


class Price(BaseModel):
    """For a million tokens, in any one currency."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    input: float = Field(default=0, ge=0, le=MAX_PRICE)
    output: float = Field(default=0, ge=0, le=MAX_PRICE)
    cached_input: float | None = Field(default=None, ge=0, le=MAX_PRICE)  # by default, `input`
    cache_write: float | None = Field(default=None, ge=0, le=MAX_PRICE)  # likewise


class AdapterEntry(BaseModel):
    """A value of a model's `adapters`, or just its folder or Hub name. What it leaves unset is as
    its base has it, but for aliases."""

    model_config = ModelOptions.model_config

    adapter: Name
    aliases: list[Name] = []
    price: Price = Price()
    fallback: Name | list[Name] | None = None
    system_prompt: str | None = None
    sampling: SamplingSetting = DefaultSampling()
    early_stop: DefaultRules = None
    max_prompt_tokens: int | None = Field(default=None, ge=1)

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: object) -> object:
        return {"adapter": given} if isinstance(given, str) else given


class Lora(NamedTuple):
    base: str  # its served name
    source: str
    stamps: list[tuple[str, int, int]]  # of a folder's files, so that a reload sees new weights


class ModelEntry(ModelOptions):
    """An item of the config file's `models`."""

    model: Name
    name: Name | None = None
    aliases: list[Name] = []
    task: Task | None = None
    revision: Name | None = None
    fallback: Name | list[Name] | None = None
    first_token_timeout_ms: float | None = Field(default=None, gt=0, le=10**9)
    price: Price = Price()
    upstreams: list[UpstreamEntry] = []
    hedge_after_ms: Annotated[float, Field(gt=0, strict=True)] | Literal["auto"] | None = None
    max_streams: int = Field(default=2048, ge=1)
    adapter: Name | None = None
    adapters: dict[Name, AdapterEntry] = {}
    model_kwargs: dict[str, JsonValue] = {}
    _lora: Lora | None = PrivateAttr(None)

    @property
    def lora(self) -> Lora | None:
        """Set if this entry stands for one of another's `adapters`."""
        return self._lora

    def with_adapters(self) -> list["ModelEntry"]:
        """Itself, and then an entry for each."""
        entries = [self]
        for name, given in self.adapters.items():
            own = {key: getattr(given, key) for key in given.model_fields_set - {"adapter"}}
            entry = self.model_copy(update={"name": name, "aliases": [], "adapters": {}} | own)
            files = sorted(Path(given.adapter).expanduser().glob("*.*"))
            stats = ((file.name, file.stat()) for file in files if file.is_file())
            stamps = [(file, stat.st_size, stat.st_mtime_ns) for file, stat in stats]
            entry._lora = Lora(self.served_name, given.adapter, stamps)
            entries.append(entry)
        return entries

    @property
    def served_name(self) -> str:
        return self.name or self.model

    @property
    def fallbacks(self) -> list[str]:
        return [self.fallback] if isinstance(self.fallback, str) else self.fallback or []

    @model_validator(mode="before")
    @classmethod
    def _lift_kwargs(cls, given: object) -> object:
        """Some of transformers' options are ours too, and must not be chosen twice."""
        if not isinstance(given, dict) or not isinstance(given.get("model_kwargs"), dict):
            return given
        entry = dict(given)
        kwargs = dict(given["model_kwargs"])
        for theirs in kwargs.keys() & {"token", "cache_dir", "subfolder", "local_files_only"}:
            raise ValueError(
                f"model_kwargs cannot have {theirs}, since Briskgate fetches the files. "
                "Use HF_TOKEN, HF_HOME, HF_HUB_OFFLINE or a local folder"
            )
        for theirs in kwargs.keys() & {"dtype", "torch_dtype", "trust_remote_code", "revision"}:
            ours = theirs.removeprefix("torch_")
            value = kwargs.pop(theirs)
            if entry.setdefault(ours, value) != value:
                raise ValueError(f"{ours} is set twice, once in model_kwargs")
        return entry | {"model_kwargs": kwargs}


class Settings(BaseSettings, ModelOptions):
    model_config = SettingsConfigDict(env_prefix="BRISKGATE_", env_ignore_empty=True)

    model: Annotated[list[Name], NoDecode] = Field(default=[DEFAULT_MODEL], min_length=1)
    """A Hugging Face model name, a folder, a GGUF file or REPO:Q4_K_M. Repeat it for more."""
    config: Path | None = None
    """A YAML file of these settings, and of settings for each model."""
    host: str = "127.0.0.1"
    """The address to listen on. Set --api-key before you expose it."""
    port: int = Field(default=8000, ge=0, le=65535)
    """The port to listen on; 0 takes a free one."""
    processes: int | None = Field(default=None, ge=1, le=256)
    """That serve the port. By default 1, or if all models are upstreams, one a core up to 8."""
    memory_budget_mb: float | None = Field(default=None, gt=0)
    """The most that the loaded models' weights and KV caches may add up to."""
    max_body_mb: float = Field(default=4, gt=0)
    """The largest request body. A larger one gets 413."""
    api_key: Annotated[list[Key], NoDecode] = []
    """[TENANT:]KEY, or its digest. Repeat it for more. With none, all are the tenant `default`."""
    admin_key: Annotated[list[Key], NoDecode] = []
    """The same, for keys that may also profile, see all usage, and purge any tenant's caches."""
    api_key_file: Annotated[list[File], NoDecode] = []
    """A file with one [TENANT:]KEY to a line. Repeat it for more."""
    admin_key_file: Annotated[list[File], NoDecode] = []
    """The same, for admin keys."""
    oidc_issuer: TrustedUrl | None = None
    """Take this OpenID Connect issuer's JWTs as keys. A token's subject is its user."""
    oidc_audience: Name | None = None
    """What a token's `aud` must have."""
    oidc_tenant_claim: Name | None = None
    """The claim that names a token's tenant. Without it, all are the tenant `default`."""
    tenant_models: Annotated[list[Grant], NoDecode] = []
    """TENANT:NAME. Repeat it for more. A tenant that is named has only its models; others, all."""
    requests_per_minute: Annotated[list[Rate], NoDecode] = []
    """[TENANT:]N. Repeat it for more; a bare number is for each tenant not named."""
    tokens_per_minute: Annotated[list[Rate], NoDecode] = []
    """The same, for the tokens of prompts and replies."""
    tokens_per_day: Annotated[list[Rate], NoDecode] = []
    """The same, as a budget for each day in UTC."""
    spend_per_day: Annotated[list[Amount], NoDecode] = []
    """[TENANT:]AMOUNT: a budget for each day in UTC, in the currency of the models' prices."""
    spend_per_month: Annotated[list[Amount], NoDecode] = []
    """The same, for each calendar month."""
    grace_seconds: float = Field(default=25, ge=0)
    """How long replies under way may take to finish at shutdown."""
    cors_origin: Annotated[list[Origin], NoDecode] = []
    """An origin whose web pages may call the API, or *. Repeat it for more."""
    redis_url: SecretStr | None = None
    """Keep conversations and caches in this Redis, not in SQLite under --data-dir."""
    cache_redis_url: SecretStr | None = None
    """Keep the caches in this other Redis, which may evict and need not persist."""
    redis_prefix: str = Field(default="briskgate:", pattern=r"^[A-Za-z0-9._:/-]{0,100}$")
    """What every Redis key starts with."""
    conversation_ttl: Seconds = Field(default=30 * 86400, ge=0)
    """Seconds for which a conversation is kept after its last change; 0 is for ever."""
    history_quota_mb: Annotated[list[Rate], NoDecode] = []
    """[TENANT:]N: the most history that a tenant may store. Repeat it for more."""
    response_cache_mb: float = Field(default=256, ge=0)
    """The size of the response cache, whose oldest replies go first; 0 turns it off."""
    response_cache_ttl: Seconds = Field(default=3600, gt=0)
    """Seconds for which a cached reply is served."""
    semantic_model: Name = DEFAULT_SEMANTIC_MODEL
    """The embedding model of the semantic cache: one that is served, a name or a folder."""
    semantic_cache_mb: float = Field(default=128, gt=0)
    """The size of the semantic cache's questions, at about 1 KB each. The oldest go first."""
    vector_cache_mb: float = Field(default=64, ge=0)
    """Each replica's cache of embeddings; 0 turns it off."""
    context_cache_mb: float = Field(default=1024, ge=0, le=2**30)
    """KV blocks kept in Redis, or else under --data-dir, to be restored; 0 turns that off."""
    context_cache_ttl: Seconds = Field(default=3600, gt=0)
    """Seconds for which they are kept after their last use."""
    log_format: Literal["auto", "json", "text"] = "auto"
    """auto, json or text. auto is text on a terminal."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """debug, which adds probes; info; or warning or error, at which only failures get a line."""
    log_text: bool = False
    """Put each whole request and reply in the log."""
    otlp_endpoint: HttpUrl | None = None
    """Send OpenTelemetry spans to this OTLP/HTTP collector, such as http://localhost:4318."""
    data_dir: Folder = platformdirs.user_data_path("briskgate")
    """Where the SQLite stores and stored KV live."""
    cache_dir: Folder = platformdirs.user_cache_path("briskgate")
    """Where packed weights and compiled kernels live."""

    @property
    def is_guarded(self) -> bool:
        return bool(self.api_key or self.admin_key or self.oidc_issuer)

    @property
    def limited_tenants(self) -> set[str]:
        limits = [each for name in LIMITS for each in getattr(self, name)]
        return {*by_tenant(limits), *models_by_tenant(self.tenant_models)} - {""}

    @property
    def tenants(self) -> set[str]:
        """Those that are known. Tokens may bring more."""
        known = {parse_key(key).tenant for key in self.api_key + self.admin_key}
        if self.oidc_issuer:
            known |= self.limited_tenants if self.oidc_tenant_claim else {DEFAULT_TENANT}
        return known or {DEFAULT_TENANT}

    @model_validator(mode="before")
    @classmethod
    def _drop_service_address(cls, given: dict[str, object]) -> dict[str, object]:
        """Kubernetes sets BRISKGATE_PORT to one, if a service is named briskgate."""
        is_address = str(given.get("port")).startswith("tcp://")
        return {name: each for name, each in given.items() if not (is_address and name == "port")}

    @field_validator(
        "model",
        "api_key",
        "admin_key",
        "api_key_file",
        "admin_key_file",
        "tenant_models",
        "cors_origin",
        *LIMITS,
        mode="before",
    )
    @classmethod
    def _split_commas(cls, value: object) -> object:
        if isinstance(value, bool):
            raise ValueError("YAML reads this as true or false. If it is text, put it in quotes")
        if isinstance(value, float):
            return [value]
        return str(value).split(",") if isinstance(value, str | int) else value
