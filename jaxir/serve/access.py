"""Who may call: the key, and the checks that keep web pages away from a server that has none."""

import hmac
import ipaddress
from contextlib import suppress

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from jaxir.serve.replies import refusal
from jaxir.serve.settings import ANY, Access, HttpError, host_name


def guard(app: FastAPI, access: Access, on_loopback: bool) -> None:
    """Around the whole application, so that no route can be added outside. The last to be added is first."""
    if access.key:
        app.add_middleware(_RequireKey, key=access.key)
    if access.origins:  # before the key, which a browser leaves out when it asks what it may send
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=["GET", "POST"],
            allow_headers=[ANY],
            expose_headers=["Retry-After"],
        )
    app.add_middleware(_RefusePages, access=access, on_loopback=on_loopback)


class _RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        offered = headers.get(b"x-api-key", b""), bearer if scheme.lower() == b"bearer" else b""
        has_key = any(hmac.compare_digest(each.strip(), self._key) for each in offered)
        if has_key or scope["path"] == "/health":
            await self._app(scope, receive, send)
        else:
            error = HttpError(401, "invalid_api_key", "the API key is missing or wrong")
            await refusal(error, scope["path"])(scope, receive, send)


class _RefusePages:
    """Any page can make a browser post here, and then `Origin` names it. A page whose own name has been
    pointed at this machine can also read the reply, and then `Host` names it. Neither knows a key."""

    def __init__(self, app: ASGIApp, access: Access, on_loopback: bool) -> None:
        self._app, self._access = app, access
        self._checks_host = bool(access.hosts) or (on_loopback and not access.key)
        self._checks_origin = bool(access.origins) or not access.key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._objection(Headers(scope=scope))
        await (refusal(error, scope["path"]) if error else self._app)(scope, receive, send)

    def _objection(self, headers: Headers) -> HttpError | None:
        for host in headers.getlist("host") if self._checks_host else ():
            if not (self._is_own(host) or ANY in self._access.hosts):
                message = f"this server does not answer to the name {host!r}; --allow-host admits one"
                return HttpError(403, "host_not_allowed", message)
        host = headers.get("host", "").lower()
        admitted = {*self._access.origins, *[f"http://{host}"] * self._is_own(host)}
        for origin in headers.getlist("origin") if self._checks_origin else ():
            if admitted.isdisjoint([origin.lower(), ANY]):
                message = f"pages from {origin!r} may not use this server; --allow-origin admits them"
                return HttpError(403, "origin_not_allowed", message)
        return None

    def _is_own(self, host: str) -> bool:
        """At any port, since a tunnel changes that."""
        name = host_name(host)
        with suppress(ValueError):
            if ipaddress.ip_address(name).is_loopback:
                return True
        named = "localhost", self._access.address.lower(), *self._access.hosts
        return bool(name) and (name in named or name.endswith(".localhost"))
