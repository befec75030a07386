"""Once any key or an issuer is set, every path but the open ones needs a key or a token."""

from starlette.types import ASGIApp, Receive, Scope, Send

from briskgate.api.access.keys import Keys
from briskgate.api.access.web_pages import PageGuard
from briskgate.api.errors import error_response
from briskgate.api.playground.routes import FILES as PLAYGROUND_FILES
from briskgate.api.state import route_path
from briskgate.errors import RequestError
from briskgate.settings import Settings
from briskgate.telemetry.trace import current_trace

OPEN_PATHS = {"/health", "/ready", "/metrics", *PLAYGROUND_FILES}


class Guard:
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
                caller = await self._keys.identify(scope)
                scope["caller"] = caller
                facts = current_trace().facts
                facts["tenant"] = caller.tenant
                if caller.key:
                    facts["key"] = caller.key
        except RequestError as error:
            app = error_response(error, scope)
        return await app(scope, receive, send)
