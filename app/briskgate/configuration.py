"""Lays flags over variables over the config file, and works out each model's settings."""

from collections import Counter
from collections.abc import Callable, Collection
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pydantic

from briskgate.errors import StartupError
from briskgate.settings import ModelEntry, Settings, UpstreamEntry
from briskgate.settings.config_file import KEY_SETTINGS, Section, read_config
from briskgate.settings.keys import parse_key
from briskgate.settings.schema import OIDC, SECRETS, ModelOptions
from briskgate.settings.secrets import read_keys, read_secret
from briskgate.settings.types import by_tenant, models_by_tenant

Schema = TypeVar("Schema", bound=pydantic.BaseModel)
FOR_LOCAL_MODELS = (
    "adapter",
    "adapters",
    "model_kwargs",
    "revision",
    "draft_model",
    "chat_template",
)


class Configuration(NamedTuple):
    settings: Settings
    models: list[ModelEntry]

    @property
    def matches_by_meaning(self) -> bool:
        return any(each.cache_matching == "semantic" for each in self.models)

    @property
    def files(self) -> list[Path]:
        """Those that it was read from."""
        settings = self.settings
        of_upstreams = [each.api_key_file for model in self.models for each in model.upstreams]
        own = [settings.config, *settings.api_key_file, *settings.admin_key_file]
        return [file.expanduser() for file in own + of_upstreams if file]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_overrides(flags: dict[str, Any]) -> dict[str, Any]:
    """What flags and variables set. They win over the config file."""
    given = _validate(
        Settings, flags, lambda key: flag(key) if key in flags else f"BRISKGATE_{key.upper()}"
    )
    return {name: getattr(given, name) for name in given.model_fields_set}


def configure(flags: dict[str, Any], *, ignored: Collection[str] = ()) -> Configuration:
    """A command names settings that it has no use for, and then needs no secret of theirs."""
    overrides = read_overrides(flags)
    config: Path | None = overrides.get("config")
    overrides |= {name: Settings.model_fields[name].default for name in overrides.keys() & ignored}
    top, items = read_config(config.expanduser(), ignored) if config else ({}, list[Section]())
    settings = _validate(Settings, top | overrides, lambda key: f"{config}: {key}")
    settings = _with_keys_from_files(settings)
    for name in top.keys() & KEY_SETTINGS if not settings.is_guarded else ():
        raise StartupError(f"{config}: {name} is empty, which would leave the server open to all.")

    def entry(index: int, item: Section) -> ModelEntry:
        return _validate(
            ModelEntry, item, lambda key: f"{config}: models[{index}].{key}".rstrip(".")
        )

    entries = [entry(index, item) for index, item in enumerate(items)]
    if "model" in overrides or not entries:  # --model picks from the file's, or adds its own
        known = {each.model: each for each in entries} | {
            each.served_name: each for each in entries
        }
        entries = [
            known.get(name) or ModelEntry(model=name) for name in dict.fromkeys(settings.model)
        ]

    def with_shared_options(entry: ModelEntry) -> ModelEntry:
        """What nobody set stays out of `model_fields_set`."""
        own = entry.model_fields_set - overrides.keys()
        shared = (ModelOptions.model_fields.keys() & settings.model_fields_set) - own
        return entry.model_copy(update={name: getattr(settings, name) for name in shared})

    given = {each.served_name: each for each in entries}
    entries = [each for entry in entries for each in with_shared_options(entry).with_adapters()]
    names = Counter(name for each in entries for name in {each.served_name, *each.aliases})
    if repeated := [name for name, count in names.items() if count > 1]:
        raise StartupError(f"Two models are called {repeated[0]}. Give each its own name.")
    for each in entries:
        own = given[each.lora.base if each.lora else each.served_name]
        if each.upstreams and any(getattr(own, name) for name in FOR_LOCAL_MODELS):
            raise StartupError(
                f"{each.served_name} runs on upstreams, so it takes no adapter, adapters, "
                "revision, draft_model, chat_template or model_kwargs."
            )
        if each.hedge_after_ms and len(each.upstreams) < 2:
            raise StartupError(f"{each.served_name} has hedge_after_ms, which needs two upstreams.")
        if {upstream.weight for upstream in each.upstreams} == {0}:
            raise StartupError(f"Every upstream of {each.served_name} has a weight of 0.")
        for name in each.fallbacks:
            if name not in names.keys() - {each.served_name, *each.aliases}:
                raise StartupError(
                    f"The fallback of {each.served_name}, {name}, is not another served model."
                )
    _check_tenants(settings, names)
    _require_prices(settings, entries)
    models = list(map(_with_upstream_keys, entries))
    for each in models:
        if each.cache_matching == "semantic" and not settings.response_cache_mb:
            raise StartupError("--cache-matching semantic needs a --response-cache-mb above 0.")
        if each.draft_model and not each.speculation:
            raise StartupError(
                f"{each.served_name} has a draft model, and speculation is off. Remove one of them."
            )
    return Configuration(settings, models)


def find_idle_limits(settings: Settings) -> list[str]:
    """Warnings, and not errors, since they must never stand in the way of removing a key."""
    named = settings.limited_tenants
    return [
        f"A limit names the tenant {tenant}, which has no key."
        for tenant in sorted(named - settings.tenants)
    ]


def _with_keys_from_files(settings: Settings) -> Settings:
    def of(files: list[Path]) -> list[pydantic.SecretStr]:
        return [key for file in files for key in read_keys(file)]

    keys = {
        "api_key": settings.api_key + of(settings.api_key_file),
        "admin_key": settings.admin_key + of(settings.admin_key_file),
    }
    return settings.model_copy(update=keys)


def _with_upstream_keys(entry: ModelEntry) -> ModelEntry:
    def with_key(upstream: UpstreamEntry) -> UpstreamEntry:
        if not upstream.api_key_file:
            return upstream
        if upstream.api_key_env:
            raise StartupError(f"{upstream.url} has api_key_env and api_key_file. Keep one.")
        return upstream.with_filed_key(read_secret(upstream.api_key_file))

    return entry.model_copy(update={"upstreams": list(map(with_key, entry.upstreams))})


def _check_tenants(settings: Settings, model_names: Collection[str]) -> None:
    if any(getattr(settings, name) for name in OIDC):
        for name in OIDC[:2]:
            if not getattr(settings, name):
                raise StartupError(f"Tokens cannot be checked without {flag(name)}.")
    owners = {parse_key(line)[:2] for line in settings.api_key + settings.admin_key}
    if len({key for _, key in owners}) < len(owners):
        raise StartupError("Two tenants have the same key. Give each its own.")
    granted = models_by_tenant(settings.tenant_models)
    for name in set().union(*granted.values()).difference(model_names):
        raise StartupError(f"--tenant-models names {name}, which is not a served model.")


def _require_prices(settings: Settings, models: list[ModelEntry]) -> None:
    """A budget that did not count an upstream's bill would only seem to be one."""
    granted = models_by_tenant(settings.tenant_models)
    for tenant, model in product(
        by_tenant(settings.spend_per_day + settings.spend_per_month), models
    ):
        is_barred = tenant in granted and granted[tenant].isdisjoint(
            [model.served_name, *model.aliases]
        )
        if model.upstreams and not model.price.model_fields_set and not is_barred:
            raise StartupError(
                f"{tenant or 'Every tenant'} has a budget of money, and {model.served_name} has no "
                "price. Give it one, which is price: {input: 0, output: 0} if it is free."
            )


def _validate(schema: type[Schema], values: Section, locate: Callable[[str], str]) -> Schema:
    try:
        return schema(**values)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        key = str(first["loc"][0]) if first["loc"] else ""
        is_quotable = key not in ("", *SECRETS) and first["type"] != "missing"
        value = f" is {first['input']!r}" if is_quotable else ""
        problem = first["msg"].removeprefix("Value error, ")
        inner = "".join(f".{step}" for step in first["loc"][1:] if isinstance(step, str))
        raise StartupError(f"{locate(key)}{inner}{value}: {problem}.") from None
