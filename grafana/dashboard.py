"""Whether p95 is healthy comes first, and then where the time goes."""

import json
from pathlib import Path

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as models

from grafana.panels import SOURCE, figure, graph, spread
from grafana.queries import WINDOW, increase, or_zero, percentiles, quantile, rate, series, total

PATH = Path(__file__).parent / "dashboards/briskgate.json"
FIRST_TOKEN, WHOLE = "time_to_first_token_seconds", "e2e_request_latency_seconds"
GENERATED = 'cache!~"hit|semantic"'  # or many quick hits would hide the slow misses
TARGET = series("p95_target_seconds")
Row = list[Builder[models.Panel]]


def latency() -> Row:
    p95_by_model = quantile(0.95, FIRST_TOKEN, GENERATED, by="model", window="1m")
    unanswered = rate("requests_total", 'outcome=~"failed|shed"', window="1m")
    return [
        figure(
            "p95 against target",
            "percentunit",
            "The last minute's first-token p95 over --p95-target-ms, for the worst model.",
            f"max(({p95_by_model} >= 0) / max by (model) ({TARGET}))",
            limits=(0.8, 1),
        ),
        figure(
            "First token p95",
            "s",
            "In the last minute, without cache hits.",
            f"{quantile(0.95, FIRST_TOKEN, GENERATED, window='1m')} >= 0",
        ),
        figure(
            "Requests",
            "reqps",
            "API requests that ended in the last minute.",
            rate("requests_total", window="1m"),
        ),
        figure(
            "Tokens/s",
            "short",
            "Generated, for replies that ended in the last minute.",
            rate("generation_tokens_total", window="1m"),
        ),
        figure(
            "Failed or shed",
            "percentunit",
            "The last minute's share of requests that failed, or were refused for load.",
            or_zero(f"{unanswered} / ({rate('requests_total', window='1m')} > 0)"),
            limits=(0.001, 0.02),
        ),
        figure(
            "Down",
            "short",
            "Gateways, Redis servers and upstreams that do not answer, as each replica sees them.",
            or_zero(
                'count(up{job=~".*briskgate.*"} == 0 or briskgate_redis_up == 0'
                f" or {series('upstream_up')} == 0)"
            ),
            limits=(0.5, 1),
        ),
        graph(
            "Time to first token",
            "s",
            "From a parsed request to its first token, without cache hits. Of several models' "
            "targets, the lowest is drawn.",
            percentiles(FIRST_TOKEN, GENERATED) | {"target": f"min({TARGET})"},
        ),
        spread(
            "Spread of first tokens",
            "Every request. Cache hits are the low band.",
            increase(f"{FIRST_TOKEN}_bucket", by="le"),
        ),
        graph(
            "First token p95 by cache result",
            "s",
            "semantic hit a reworded question; shared joined an identical request in flight; "
            "bypass did not read the cache.",
            {"{{cache}}": quantile(0.95, FIRST_TOKEN, by="cache")},
        ),
        graph(
            "Between tokens",
            "s",
            "It grows with the batch, and while prompts are read beside the streams.",
            percentiles("inter_token_latency_seconds"),
        ).span(12),
        graph(
            "Whole reply",
            "s",
            "From a parsed request to its last token, without cache hits.",
            percentiles(WHOLE, GENERATED),
        ).span(12),
    ]


def stages() -> Row:
    early = 'stage!="decode"'
    spent = rate("request_stage_seconds_sum", by="stage")
    lag = f"sum by (le, instance) (rate(briskgate_event_loop_lag_seconds_bucket[{WINDOW}]))"
    return [
        graph(
            "Stages before the first token, p95",
            "s",
            "queue: add workers or replicas. prefill: shorten prompts, or keep their start. "
            "store: look at Redis. match: the semantic cache. load: a lazy model was loaded.",
            {"{{stage}}": quantile(0.95, "request_stage_seconds", early, by="stage")},
        ),
        graph(
            "Mean time of a request, by stage",
            "s",
            "Over all accepted requests, cache hits included.",
            {"{{stage}}": f"{spent} / scalar({rate('response_cache_requests_total')})"},
            stacked=True,
        ),
        graph(
            "Event loop lag, p99",
            "s",
            "How late a gateway's timers fire. Above 20 ms it is short of CPU, and delays every "
            "stream: run briskgate profile.",
            {"{{instance}}": f"histogram_quantile(0.99, {lag})"},
        ),
    ]


def caches() -> Row:
    return [
        graph(
            "Response cache",
            "reqps",
            "Accepted requests by cache result.",
            {"{{cache}}": rate("response_cache_requests_total", by="cache")},
            stacked=True,
        ),
        graph(
            "Prompt tokens/s by source",
            "short",
            "All but computed were reused: from a worker's KV, from KV in Redis, by an upstream, "
            "or with a whole cached response.",
            {"{{source}}": rate("prompt_tokens_total", by="source")},
            stacked=True,
        ),
        graph(
            "KV blocks/s to and from Redis",
            "short",
            "The context cache. A block that is corrupt or failed is computed again.",
            {"{{event}}": or_zero(rate("context_cache_blocks_total", by="event"))},
        ),
    ]


def retrieval() -> Row:
    return [
        graph(
            "Embeddings and reranking, p95",
            "s",
            "From a parsed request to its vectors or scores, bulk jobs included.",
            {"{{model}}": or_zero(f"{quantile(0.95, 'pooling_latency_seconds', by='model')} >= 0")},
        ),
        graph(
            "Texts/s",
            "short",
            "Embedded or ranked by a model, or found in the cache of vectors.",
            {"{{source}}": rate("pooled_texts_total", by="source")},
            stacked=True,
        ),
        graph(
            "Semantic cache",
            "reqps",
            "distant had no question as near as the threshold, and guarded had one that was ruled "
            "out. encoder_failed includes an encoder that was slow.",
            {"{{outcome}}": rate("semantic_cache_lookups_total", by="outcome")},
            stacked=True,
        ),
    ]


def workers() -> Row:
    steps = rate("batch_size_count", by="model")
    return [
        graph(
            "Running and waiting",
            "short",
            "Sequences being generated, and queued for a place in a batch.",
            {each: total(series(f"num_requests_{each}")) for each in ("running", "waiting")},
        ),
        graph(
            "Batch size",
            "short",
            "The mean number of sequences in a step.",
            {"{{model}}": or_zero(f"{rate('batch_size_sum', by='model')} / {steps}")},
        ),
        graph(
            "KV cache in use",
            "percentunit",
            "On the fullest replica. Near 100% sequences are preempted: raise --kv-cache-mb.",
            {"{{model}}": or_zero(f"max by (model) ({series('kv_cache_usage_perc')})")},
        ),
        graph(
            "Memory",
            "bytes",
            "Resident on the host, for the largest worker of each model and the largest gateway. "
            "The budget is a replica's weights and full KV caches, on whichever device.",
            {
                "{{model}}": or_zero(f"max by (model) ({series('worker_resident_memory_bytes')})"),
                "{{model}} budget": or_zero(f"max by (model) ({series('model_memory_bytes')})"),
                "gateway": "max(briskgate_process_resident_memory_bytes)",
            },
        ),
        graph(
            "Workers",
            "short",
            "How many are ready, and how many loads, restarts and preemptions there were.",
            {
                "ready": or_zero(total(series("workers_ready"))),
                "loads": or_zero(increase("model_loads_total")),
                "restarts": or_zero(increase("worker_restarts_total")),
                "preemptions": or_zero(increase("num_preemptions_total")),
            },
        ),
        graph(
            "Stop reasons",
            "ops",
            "Why generated choices ended. max_tokens, context_length and deadline cut them short.",
            {"{{reason}}": rate("stop_reasons_total", by="reason")},
            stacked=True,
        ),
    ]


def drafts() -> Row:
    proposed = rate("drafts_proposed_total", by="source")
    accepted = rate("drafts_accepted_total", by="source")
    return [
        graph(
            "Guesses proposed/s",
            "short",
            "Guessed tokens that were computed, by source. They fall away as the batch fills.",
            {"{{source}}": or_zero(proposed)},
            stacked=True,
        ),
        graph(
            "Guesses accepted/s",
            "short",
            "Those that were right. Each is a token that took no step of its own.",
            {"{{source}}": or_zero(accepted)},
            stacked=True,
        ),
        graph(
            "Share of guesses accepted",
            "percentunit",
            "Where rows are nearly free, long shots are taken too, so a low share is no fault.",
            {"{{source}}": or_zero(f"{accepted} / ({proposed} > 0)")},
        ),
    ]


def tenants() -> Row:
    def by_tenant(name: str) -> str:
        return rate(f"tenant_{name}_total", by="tenant")

    tokens = f"{by_tenant('prompt_tokens')} + {by_tenant('completion_tokens')}"
    shown = {
        "Requests by tenant": (
            "reqps",
            "Taken by a model or a cache.",
            by_tenant("requests"),
        ),
        "Tokens/s by tenant": ("short", "Of prompts and replies, cache hits included.", tokens),
        "Cost an hour by tenant": (
            "short",
            "By each model's price.",
            f"3600 * {by_tenant('cost')}",
        ),
        "Cache hits by tenant": (
            "reqps",
            "Those that needed no model.",
            by_tenant("cache_hits"),
        ),
        "Tokens/s saved by caches": (
            "short",
            "Those of cached replies and vectors.",
            by_tenant("saved_tokens"),
        ),
        "Cost an hour saved by caches": (
            "short",
            "What those tokens would have cost.",
            f"3600 * {by_tenant('saved_cost')}",
        ),
    }
    return [
        graph(title, unit, text, {"{{tenant}}": query}, stacked=True)
        for title, (unit, text, query) in shown.items()
    ]


def errors() -> Row:
    store_errors = f"sum by (operation) (rate(briskgate_store_errors_total[{WINDOW}]))"
    return [
        graph(
            "Errors",
            "reqps",
            "By status, including errors within a stream. The log has each one's code.",
            {"{{status}}": rate("request_errors_total", by="status")},
        ),
        graph(
            "Shed and passed on",
            "reqps",
            "Requests refused for load, and requests given to a fallback model.",
            {
                "{{reason}}": rate("requests_shed_total", by="reason"),
                "fallback": rate("fallbacks_total"),
            },
        ),
        graph(
            "Store errors",
            "ops",
            "history fails a request, and usage waits in memory. The others cost a cache miss.",
            {"{{operation}}": store_errors},
        ),
        graph(
            "Redis and upstreams",
            "percentunit",
            "The share of replicas that reach each one.",
            {
                "{{role}}{{upstream}}": or_zero(
                    "avg by (role) (briskgate_redis_up) or "
                    f"avg by (upstream) ({series('upstream_up')})"
                )
            },
        ).span(8),
        graph(
            "Attempts on upstreams",
            "reqps",
            "refused was a sound refusal, such as a 429. lost was outrun by a hedge.",
            {
                "{{upstream}} {{outcome}}": or_zero(
                    rate("upstream_requests_total", by="upstream, outcome")
                )
            },
        ).span(8),
        graph(
            "Hedges",
            "reqps",
            "Requests that also went to a second upstream, and those that it answered first.",
            {"sent": rate("hedges_sent_total"), "won": rate("hedges_won_total")},
        ).span(8),
    ]


def render() -> str:
    model = (
        dashboard.QueryVariable("model")
        .label("Model")
        .datasource(SOURCE)
        .query("label_values(briskgate_p95_target_seconds, model)")
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .multi(True)
        .include_all(True)
        .all_value(".*")  # which also takes in requests that named no model
        .current(models.VariableOption(selected=True, text="All", value="$__all"))
    )
    board = (
        dashboard.Dashboard("Briskgate")
        .uid("briskgate")
        .refresh("5s")
        .time("now-15m", "now")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .with_variable(model)
    )
    for row in (latency, stages, caches, retrieval, workers, drafts, tenants, errors):
        board.with_row(dashboard.Row(row.__name__.capitalize()))
        for panel in row():
            board.with_panel(panel)
    built = board.build()
    for number, each in enumerate(built.panels or (), 1):
        each.id_val = number
    return json.dumps(built, cls=JSONEncoder, indent=2, sort_keys=True) + "\n"
