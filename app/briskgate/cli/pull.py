"""briskgate pull"""

import argparse
import asyncio
from typing import Any

from briskgate.cli.setting_flags import add_setting_flags, configured
from briskgate.configuration import Configuration
from briskgate.errors import StartupError
from briskgate.settings.config_file import FOR_SERVING
from briskgate.settings.schema import ModelOptions

SETTINGS = ("model", "config", "cache_dir", "semantic_model", *ModelOptions.model_fields)
UNUSED = (*FOR_SERVING, "upstreams", "redis_url", "cache_redis_url")


def register(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Downloads, packs and compiles what `serve` would with these flags, so that it starts at "
        "once and with no network. It needs no store and no keys."
    )
    add_setting_flags(parser, SETTINGS)
    parser.set_defaults(run=run)


def run(flags: dict[str, Any]) -> None:
    with configured(flags, UNUSED) as configuration:
        asyncio.run(_pull(configuration))


async def _pull(configuration: Configuration) -> None:
    from briskgate.gateway.assembly import build_catalog
    from briskgate.telemetry.metrics import Metrics

    catalog = build_catalog(configuration, Metrics())
    try:
        for backend in (each for each in catalog.backends if not each.entry.upstreams):
            try:
                await backend.pull()
            except StartupError as error:
                raise StartupError(f"{backend.name}: {error}") from None
            print(f"{backend.name} is ready to serve", flush=True)
    finally:
        await catalog.close()
