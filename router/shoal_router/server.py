"""A service behind a listening socket, from the first 503 to the last byte."""

import asyncio
import socket
from collections.abc import Callable

import uvicorn

from shoal_core.config import ServerOptions
from shoal_core.errors import ConfigError
from shoal_core.messages import Deployment
from shoal_router.http.app import create_app
from shoal_router.replica import Worker
from shoal_router.service import Service


class Server:
    def __init__(
        self, deployment: Deployment, options: ServerOptions, spawn: Callable[[], Worker]
    ) -> None:
        self._socket = _listen(options)
        self.port: int = self._socket.getsockname()[1]
        self.service = Service(deployment, spawn, options.max_queue)
        config = uvicorn.Config(
            create_app(self.service, options),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,  # longer than clients keep a connection, so none is cut in use
            timeout_graceful_shutdown=1,
        )
        self._http = uvicorn.Server(config)
        self._serving = asyncio.create_task(self._http.serve([self._socket]))
        self.running = asyncio.create_task(self.service.run())  # done only if it has failed

    async def stop(self) -> None:
        """Requests in flight get an error, and not a reply that merely breaks off."""
        self.running.cancel()
        await asyncio.wait([self.running])
        self._http.should_exit = True
        await self._serving


def _listen(options: ServerOptions) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        return socket.create_server((options.host, options.port), family=family, backlog=2048)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        place = f"{options.host}:{options.port}"
        raise ConfigError(f"cannot listen on {place}: {cause} (see --host and --port)") from None
