"""Writes the tables of docs/settings.md from the schema. Run it with `make docs`."""

import re
from pathlib import Path

from briskgate.configuration import flag
from briskgate.settings import Settings
from briskgate.settings.schema import ModelOptions

PATH = Path(__file__).parents[1] / "docs/settings.md"
START = "<!-- make docs writes from here -->"
END = "<!-- to here -->"
# Each heading links to the page that explains its settings.
TOPICS = {
    "Serving": "model config host port processes max_body_mb cors_origin grace_seconds",
    "[Keys](access.md) and [limits](tenants.md#rate-limits)": (
        "api_key admin_key api_key_file admin_key_file oidc_issuer oidc_audience oidc_tenant_claim "
        "tenant_models requests_per_minute "
        "tokens_per_minute tokens_per_day spend_per_day spend_per_month"
    ),
    "[Devices and precision](models.md#devices-and-precision)": (
        "device dtype quantization activations trust_remote_code"
    ),
    "Workers and [memory](#lazy-models)": (
        "workers threads kv_cache_mb step_tokens step_ms memory_budget_mb lazy idle_timeout"
    ),
    "[Prompts](conversations.md#long-chats) and [replies](early-stopping.md)": (
        "max_context max_prompt_tokens system_prompt chat_template chat_template_kwargs "
        "tool_triage sampling early_stop"
    ),
    "[Speculation](speculation.md)": "speculation draft_model draft_index_mb",
    "[Load](operations.md#admission)": "max_batch max_queue latency_target_ms step_timeout",
    "[Caches](caching.md)": (
        "response_cache_mb response_cache_ttl cache_sampled cache_matching semantic_threshold "
        "semantic_model semantic_cache_mb vector_cache_mb context_cache_mb context_cache_ttl"
    ),
    "[Stores](stores.md) and [files](#files)": (
        "redis_url cache_redis_url redis_prefix conversation_ttl history_quota_mb data_dir "
        "cache_dir"
    ),
    "[Logs](metrics.md#logs) and [metrics](metrics.md)": (
        "log_format log_level log_text otlp_endpoint p95_target_ms"
    ),
}


def render() -> str:
    """The page as it should be."""
    before, _, rest = PATH.read_text("utf-8").partition(START)
    tables = "".join(_table(topic, names.split()) for topic, names in TOPICS.items())
    return f"{before}{START}\n{tables}\n{END}{rest.partition(END)[2]}"


def _table(topic: str, names: list[str]) -> str:
    rows = ["| Flag | Default | Meaning |", "|---|---|---|"]
    for name in names:
        field = Settings.model_fields[name]
        mark = " †" if name in ModelOptions.model_fields else ""
        meaning = _markdown(str(field.description))
        rows.append(f"| `{flag(name)}`{mark} | {_default(field.default)} | {meaning} |")
    return f"\n### {topic}\n\n" + "\n".join(rows) + "\n"


def _default(value: object) -> str:
    match value:
        case bool():
            return "on" if value else "off"
        case Path():  # it differs between machines
            return "see [files](#files)"
        case str() | int() | float():
            return f"`{value}`"
        case [only]:
            return f"`{only}`"
    return ""


def _markdown(help_text: str) -> str:
    """Sets flags, JSON and patterns such as [TENANT:]KEY as code."""
    code = r"--[a-z-]+|\{.*\}|http://[\w:]+|\[TENANT:\]\w+|TENANT:NAME|NAME\[.*\]|\*"
    return re.sub(code, r"`\g<0>`", help_text).replace("|", r"\|")


if __name__ == "__main__":
    PATH.write_text(render(), "utf-8")
