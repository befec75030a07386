"""Opens the store of history and usage for a command, whether or not a server is using it."""

import argparse
import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from briskgate.cli.setting_flags import add_setting_flags, configured
from briskgate.errors import StartupError
from briskgate.settings import Settings
from briskgate.settings.config_file import FOR_SERVING

if TYPE_CHECKING:
    from briskgate.store.contracts import Archive

Result = TypeVar("Result")


def add_store_flags(parser: argparse.ArgumentParser) -> None:
    add_setting_flags(parser, ("config", "data_dir", "redis_url", "redis_prefix"))


def with_archive(
    flags: dict[str, Any],
    work: Callable[["Archive"], Awaitable[Result]],
    *,
    may_create: bool = False,
) -> Result:
    with configured(flags, (*FOR_SERVING, "upstreams", "cache_redis_url")) as configuration:
        return asyncio.run(_run(configuration.settings, work, may_create))


async def _run(
    settings: Settings, work: Callable[["Archive"], Awaitable[Result]], may_create: bool
) -> Result:
    from briskgate.gateway.history.labels import labels_of
    from briskgate.store.contracts import StoreError
    from briskgate.store.sqlite.archive import FILE_NAME
    from briskgate.store.stores import Stores

    if not (may_create or settings.redis_url or (settings.data_dir / FILE_NAME).exists()):
        raise StartupError(
            f"{settings.data_dir} holds no history. Give the server's --config, --data-dir or "
            "--redis-url."
        )
    without_caches = settings.model_copy(update={"response_cache_mb": 0, "context_cache_mb": 0})
    stores = Stores(without_caches, labels_of)
    try:
        return await work(stores.archive)
    except StoreError as error:
        raise StartupError(f"The store failed. {error}") from None
    finally:
        await stores.close()
