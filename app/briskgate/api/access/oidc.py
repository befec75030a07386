"""Takes the JWTs of an OpenID Connect issuer as keys."""

import asyncio
import contextlib
import json
import logging
import re
from contextvars import Context
from typing import Any

import httpx
import jwt

from briskgate.api.access.caller import Caller, refused
from briskgate.api.users import stored_name
from briskgate.errors import UnavailableError, first_line
from briskgate.settings import Settings
from briskgate.settings.types import DEFAULT_TENANT, TENANT_PATTERN, trusted_url

log = logging.getLogger(__name__)

# Not HMAC, whose secret would be the public key, and not "none".
ALGORITHMS = (
    *(kind + bits for kind in ("RS", "PS", "ES") for bits in ("256", "384", "512")),
    "EdDSA",
)
KEY_NAME = "oidc"
REFRESH_SECONDS = 300
PAUSE_SECONDS = 2  # between fetches, however many tokens name a key that is not known
FETCH_SECONDS = 5
EARLY_SECONDS = 60  # that the issuer's clock may be ahead
MAX_BYTES = 2**20
Json = dict[str, Any]


class Issuer:
    def __init__(self, settings: Settings) -> None:
        self._url = str(settings.oidc_issuer)
        self._audience = settings.oidc_audience
        self._tenant_claim = settings.oidc_tenant_claim
        self._keys: list[Json] = []
        self._is_reachable = True  # at the last try
        self._following: asyncio.Task[None] | None = None
        self._is_wanted = asyncio.Event()
        self._next_fetch = asyncio.Event()  # set when the next to begin has ended

    def follow(self) -> asyncio.Task[None]:
        """A server calls this at its start. Under another program's, the first token does."""
        if not self._following or self._following.done():
            self._following = asyncio.create_task(self._fetch_for_ever(), context=Context())
        return self._following

    async def _fetch_for_ever(self) -> None:
        """While the issuer is down, its last keys stand."""
        while True:
            self._is_wanted.clear()
            this_fetch = self._next_fetch
            self._next_fetch = asyncio.Event()
            try:
                async with asyncio.timeout(FETCH_SECONDS):
                    self._keys = await self._fetch_keys()
                self._is_reachable = True
            except Exception as error:  # a stranger's server can answer anything
                if self._is_reachable:
                    cause = first_line(error) or type(error).__name__
                    log.error("Cannot fetch the keys of %s: %s", self._url, cause)
                self._is_reachable = False
            this_fetch.set()
            await asyncio.sleep(PAUSE_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(
                    REFRESH_SECONDS if self._is_reachable else FETCH_SECONDS
                ):
                    await self._is_wanted.wait()

    async def identify(self, token: bytes) -> Caller:
        """Raises RequestError. The caller is to check its expiry, for which there is no leeway."""
        try:
            header = jwt.get_unverified_header(token)
            if (algorithm := header.get("alg")) not in ALGORITHMS:
                raise jwt.InvalidAlgorithmError("Its algorithm is not one with a public key")
            claims = jwt.decode(
                token,
                jwt.PyJWK(await self._key(header.get("kid"), algorithm), algorithm),
                [algorithm],
                {"require": ["exp", "iss", "aud", "sub"]},
                audience=self._audience,
                issuer=[self._url],
                leeway=EARLY_SECONDS,
            )
            expires = float(claims["exp"])
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError) as error:
            raise refused(f"The token is not valid. {first_line(error)[:200]}.") from None
        tenant = claims.get(self._tenant_claim) if self._tenant_claim else DEFAULT_TENANT
        if not (type(tenant) in (str, int) and re.fullmatch(TENANT_PATTERN, str(tenant))):
            raise refused(f"The token's claim {self._tenant_claim} is not a tenant's name.")
        if not (claims["sub"] and claims["sub"].isprintable()):
            raise refused("The token's subject is not a name.")
        return Caller(str(tenant), key=KEY_NAME, person=stored_name(claims["sub"]), expires=expires)

    async def _key(self, id_: str | None, algorithm: str) -> Json:
        """One that is not known may be new, so the keys are fetched again."""
        if not self._find(id_):
            self.follow()
            self._is_wanted.set()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(PAUSE_SECONDS + FETCH_SECONDS):
                    await self._next_fetch.wait()
        if not (named := self._find(id_)) and not (self._is_reachable and self._keys):
            message = "The token cannot be checked, since its issuer is out of reach."
            raise UnavailableError(message, code="issuer_unavailable")
        for key in named:
            if key.get("alg", algorithm) == algorithm:
                return key
        raise jwt.InvalidKeyError("The issuer has no such key")

    def _find(self, id_: str | None) -> list[Json]:
        """A token may leave out the id only where there is one key."""
        if id_ is None and len(self._keys) == 1:
            return self._keys
        return [key for key in self._keys if key.get("kid") == id_]

    async def _fetch_keys(self) -> list[Json]:
        client = await asyncio.to_thread(httpx.AsyncClient)  # which reads the certificates
        async with client:
            about = await _get(client, f"{self._url.rstrip('/')}/.well-known/openid-configuration")
            if about["issuer"] != self._url:
                raise ValueError(
                    f"it calls itself {about['issuer']!r:.200}. Set that as the issuer"
                )
            published = await _get(client, trusted_url(about["jwks_uri"]))
        return [key for key in published["keys"] if key.get("use", "sig") == "sig"]


async def _get(client: httpx.AsyncClient, url: str) -> Json:
    body = b""
    async with client.stream("GET", url) as response:
        async for part in response.raise_for_status().aiter_bytes():
            body += part
            if len(body) > MAX_BYTES:
                raise ValueError(f"{url} is over {MAX_BYTES // 2**20} MB")
    return dict(json.loads(body))
