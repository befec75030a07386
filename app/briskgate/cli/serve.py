"""briskgate serve"""

import argparse
import contextlib
import ipaddress
import json
import logging
import os
import resource
import shlex
import signal
import time
from functools import partial
from typing import TYPE_CHECKING, Any

from briskgate.cgroups import cpu_quota
from briskgate.cli.setting_flags import add_setting_flags, configured
from briskgate.configuration import Configuration
from briskgate.errors import StartupError
from briskgate.pool.cpus import allowed_cores, threads_per_worker
from briskgate.settings import Settings
from briskgate.settings.environment import find_lost_keys
from briskgate.telemetry import logs

if TYPE_CHECKING:
    from briskgate.gateway.gateway import Gateway

log = logging.getLogger(__name__)

QUESTION = "Why is the sky blue?"
CHAT = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 100}
EXAMPLES: dict[str, tuple[str, dict[str, Any]]] = {
    "generate": ("chat/completions", CHAT),
    "embed": ("embeddings", {"input": QUESTION}),
    "rerank": ("rerank", {"query": QUESTION, "documents": ["Blue jeans", "Air scatters light"]}),
}


def register(parser: argparse.ArgumentParser) -> None:
    parser.description = "Each flag is also a variable: --max-queue is BRISKGATE_MAX_QUEUE."
    add_setting_flags(parser, Settings.model_fields)
    parser.set_defaults(run=run)


def run(flags: dict[str, Any]) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is a server to reload
    read_at_ns = time.time_ns()
    with configured(flags) as configuration:
        _serve(configuration, flags, read_at_ns)


def _serve(configuration: Configuration, flags: dict[str, Any], read_at_ns: int) -> None:
    settings = configuration.settings
    has_keys = settings.is_guarded
    if not has_keys and (lost := find_lost_keys(settings.config)):
        raise StartupError(f"The server would be open to all, since it has no key. {lost[0]}")
    allow_many_connections()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are the workers'

    from briskgate.api.processes.parent import ParentServer
    from briskgate.api.server import Server, listen
    from briskgate.gateway.assembly import build_gateway

    with listen(settings.host, settings.port) as listener:
        is_local = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        if not (is_local or has_keys):
            log.warning("Anyone who can reach %s can use this server. Set --api-key", settings.host)
        greet = partial(_greet, settings, listener.getsockname()[1])
        server: Server
        if (count := settings.processes or _usual_processes(configuration)) > 1:
            server = ParentServer(configuration, count, greet)
        else:
            gateway = build_gateway(configuration)
            server = Server(gateway, settings, partial(greet, gateway))
        server.reload_from(configuration, flags, read_at_ns)
        server.run([listener])


def _usual_processes(configuration: Configuration) -> int:
    """Local models' workers need the cores more, and so does the semantic cache's encoder."""
    if configuration.matches_by_meaning or not all(each.upstreams for each in configuration.models):
        return 1
    return threads_per_worker(1, allowed_cores(), cpu_quota())


def allow_many_connections() -> None:
    """The usual limit of 1,024 open files would be reached at 500 relayed streams."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (65536, 10240):  # macOS has a ceiling below its hard limit
        with contextlib.suppress(ValueError, OSError):
            wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            return resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return None


def _greet(settings: Settings, port: int, gateway: "Gateway") -> None:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
    if settings.log_format == "json":  # whoever asks for it may be parsing stdout too
        log.info("Briskgate is ready at %s", url)
        return
    backend = min(gateway.catalog.served, key=lambda each: not each.can("generate"))
    path, fields = EXAMPLES[backend.task or "generate"]
    body = json.dumps({"model": backend.name, **fields})
    curl = ["curl", f"{url}/{path}", "-H", "Content-Type: application/json", "-d", body]
    key = ' -H "Authorization: Bearer $KEY"' if settings.is_guarded else ""
    logs.writer.flush()
    print(
        f"\nBriskgate is ready at {url}\n\n  Playground: {url.removesuffix('v1')}\n"
        f"  {shlex.join(curl)}{key}\n",
        flush=True,
    )
