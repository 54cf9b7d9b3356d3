"""What every request passes before a route sees it. Plain ASGI, which hides no disconnect."""

import asyncio
import hmac
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shoal_core.config import ServerOptions, is_loopback
from shoal_router.http import errors

HEALTH_ROUTES = ("/health", "/v1/health")


class Guard:
    """Checks the caller, reads the body within its limit, and cancels the route if they leave."""

    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._app, self._options = app, options

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            outcome = self._refusal(scope["path"], request.headers) or await self._read(request)
        except ClientDisconnect:
            return
        if isinstance(outcome, Response):
            await outcome(scope, receive, send)
            return
        replay: asyncio.Queue[Message] = asyncio.Queue()
        replay.put_nowait({"type": "http.request", "body": outcome})
        route = asyncio.ensure_future(self._app(scope, replay.get, send))
        left = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
        try:
            await asyncio.wait([route, left], return_when=asyncio.FIRST_COMPLETED)
        finally:
            left.cancel()
            route.cancel()
        await asyncio.wait([route])
        if not route.cancelled():
            route.result()

    def _refusal(self, path: str, headers: Headers) -> Response | None:
        if path in HEALTH_ROUTES:
            return None
        if key := self._options.api_key:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            given = (
                token.strip() if scheme.lower() == "bearer" else "",
                headers.get("x-api-key", ""),
            )
            if any(hmac.compare_digest(g.encode(), key.encode()) for g in given):
                return None
            message = "the API key is missing or wrong (send Authorization: Bearer KEY)"
            return errors.response(401, errors.body(message, "authentication_error"))
        # With no key, any page that the operator's browser shows could call. A browser names such
        # a page in Origin; if the page has pointed its own name at this machine, in Host.
        host = headers.get("host", "")
        foreign = "origin" in headers and headers["origin"].partition("://")[2] != host
        if foreign or (is_loopback(self._options.host) and not _names_loopback(host)):
            message = "with no --api-key, requests from other sites or host names are refused"
            return errors.response(403, errors.body(message, "permission_error"))
        return None

    async def _read(self, request: Request) -> bytes | Response:
        limit, body = self._options.max_body_bytes, bytearray()
        if int(request.headers.get("content-length", 0)) <= limit:
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    break
            else:
                return bytes(body)
        message = f"the body is larger than {limit:,} bytes (raise --max-body-bytes)"
        return errors.response(413, errors.body(message, "invalid_request_error"))


def _names_loopback(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False
