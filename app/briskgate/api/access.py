"""Who is calling. Once any key is set, every path but the open ones needs one."""

import hashlib
from typing import NamedTuple

from fastapi import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from briskgate.api.errors import error_response
from briskgate.api.playground.routes import FILES as PLAYGROUND_FILES
from briskgate.api.state import route_path
from briskgate.api.web_pages import PageGuard
from briskgate.errors import ForbiddenError, UnknownKeyError
from briskgate.settings import Settings
from briskgate.settings.types import DEFAULT_TENANT, split_key
from briskgate.telemetry.trace import current_trace

OPEN_PATHS = {"/health", "/ready", "/metrics", *PLAYGROUND_FILES}


class Caller(NamedTuple):
    tenant: str
    is_admin: bool

    @property
    def viewer(self) -> str | None:
        """The tenant whose view of the server it has. None is the whole."""
        return None if self.is_admin else self.tenant

    def tenant_to_act_on(self, named: str | None) -> str | None:
        """None is all of them."""
        if not self.is_admin and named not in (None, self.tenant):
            raise ForbiddenError("Naming another tenant needs an admin key.", param="tenant")
        return self.viewer or named


def caller_of(request: Request) -> Caller:
    caller: Caller = request.scope["caller"]
    return caller


class Keys:
    def __init__(self, settings: Settings) -> None:
        self.is_open = True
        self.replace(settings)

    def replace(self, settings: Settings) -> None:
        """A server that has had keys stays closed, even with none left."""
        self._callers = {
            _hash(key.encode()): Caller(tenant, is_admin)
            for keys, is_admin in ((settings.api_key, False), (settings.admin_key, True))
            for tenant, key in map(split_key, keys)
        }
        self.is_open = self.is_open and not self._callers

    def identify(self, headers: list[tuple[bytes, bytes]]) -> Caller:
        if self.is_open:
            return Caller(DEFAULT_TENANT, is_admin=True)
        keys = offered_keys(headers)
        for key in keys:
            if caller := self._callers.get(_hash(key)):
                return caller
        problem = "Send an API key, in the header `Authorization: Bearer KEY` or `x-api-key`."
        problem = "The API key is not valid." if keys else problem
        raise UnknownKeyError(problem, code="invalid_api_key")


class Access:
    def __init__(self, app: ASGIApp, keys: Keys, settings: Settings) -> None:
        self._app = app
        self._keys = keys
        self._pages = PageGuard(settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        app = self._app
        try:
            if self._keys.is_open:  # a page has no key, so with keys it can do no harm
                self._pages.check(scope)
            if route_path(scope) not in OPEN_PATHS:
                caller = self._keys.identify(scope["headers"])
                scope["caller"] = caller
                current_trace().facts["tenant"] = caller.tenant
        except (ForbiddenError, UnknownKeyError) as error:
            app = error_response(error, scope)
        return await app(scope, receive, send)


def offered_keys(headers: list[tuple[bytes, bytes]]) -> list[bytes]:
    given = dict(headers)
    scheme, _, token = given.get(b"authorization", b"").partition(b" ")
    keys = [token if scheme.lower() == b"bearer" else b"", given.get(b"x-api-key", b"")]
    return list(filter(None, map(bytes.strip, keys)))


def _hash(key: bytes) -> bytes:
    """Hashes are what is compared, so the time that takes says nothing about a key."""
    return hashlib.sha256(key).digest()
