"""Finds whose key or token a request has."""

import time
from typing import TYPE_CHECKING

from starlette.types import Scope

from briskgate.api.access.audit import audit
from briskgate.api.access.caller import Caller, refused
from briskgate.errors import UnknownKeyError
from briskgate.settings import Settings
from briskgate.settings.keys import key_digest, parse_key, short_name
from briskgate.settings.types import DEFAULT_TENANT

if TYPE_CHECKING:
    from briskgate.api.access.oidc import Issuer


class Keys:
    def __init__(self, settings: Settings) -> None:
        self.issuer: Issuer | None = None
        if settings.oidc_issuer:
            from briskgate.api.access import oidc  # cryptography slows the start

            self.issuer = oidc.Issuer(settings)
        self.is_open = not self.issuer
        self.replace(settings)

    def replace(self, settings: Settings) -> None:
        """A server that has had keys stays closed, even with none left. Of two lines for one key,
        the one that expires first stands."""
        self._callers = {
            key.digest: Caller(key.tenant, is_admin, key.name, expires=key.expires)
            for lines, is_admin in ((settings.api_key, False), (settings.admin_key, True))
            for key in sorted(map(parse_key, lines), key=lambda key: (-key.expires, key.name))
        }
        self.is_open = self.is_open and not self._callers

    @property
    def names(self) -> dict[tuple[bytes, Caller], str]:
        """Of the keys in force, to tell what a reload changed."""
        return {each: f"{each[1].tenant}:{each[1].key}" for each in self._callers.items()}

    async def identify(self, scope: Scope) -> Caller:
        """Raises RequestError."""
        if self.is_open:
            return Caller(DEFAULT_TENANT, is_admin=True)
        if not (offered := offered_keys(scope)):
            raise refused(
                "Send an API key, in the header `Authorization: Bearer KEY` or `x-api-key`."
            )
        caller = Caller("", key=short_name(key_digest(offered[0])))
        try:
            caller = await self._find(offered)
            if caller.expires <= time.time():
                raise refused(f"The {'token' if caller.person else 'API key'} has expired.")
        except UnknownKeyError as error:
            audit("refuse_key", {**scope, "caller": caller}, reason=str(error))
            raise
        return caller

    async def _find(self, offered: list[bytes]) -> Caller:
        for key in offered:
            if caller := self._callers.get(key_digest(key)):
                return caller
        for key in offered:
            if self.issuer and key.count(b".") == 2:
                return await self.issuer.identify(key)
        raise refused("The API key is not valid.")


def offered_keys(scope: Scope) -> list[bytes]:
    given = dict(scope["headers"])
    scheme, _, token = given.get(b"authorization", b"").partition(b" ")
    keys = [token if scheme.lower() == b"bearer" else b"", given.get(b"x-api-key", b"")]
    return list(filter(None, map(bytes.strip, keys)))
