"""`lineal ui`: serves read-only pages on loopback, behind a token, with no script or outside content."""

import socket
from collections.abc import Iterable
from contextlib import suppress
from importlib.resources import files

import click
import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.convertors import IntegerConvertor, register_url_convertor
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lineal.methods.errors import InputError, LinealError
from lineal.methods.registry import built_in_methods
from lineal.web import comparison, pages, search
from lineal.web.method import MethodPages, all_pages, pages_of
from lineal.web.rendering import TEMPLATES
from lineal.workspace.database import database, has_database, reading
from lineal.workspace.doors import Door, with_token
from lineal.workspace.settings import current_workspace, masked

LOOPBACK = "127.0.0.1"
HEADERS = {
    "content-security-policy": (
        "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; base-uri 'none'; "
        "frame-ancestors 'none'"
    ),
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}


class _Id(IntegerConvertor):
    regex = "[0-9]{1,18}"  # Any number of 18 digits fits in a bigint.


register_url_convertor("id", _Id())


def _with_headers(app: ASGIApp) -> ASGIApp:
    added = [(name.encode(), value.encode()) for name, value in HEADERS.items()]

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        async def sending(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), *added]}
            await send(message)

        await app(scope, receive, sending)

    return wrapped


def _stylesheet(request: Request) -> Response:
    return Response(files("lineal.web").joinpath("style.css").read_bytes(), media_type="text/css")


def _icon(request: Request) -> Response:
    return Response(TEMPLATES.part(request, "icon.html"), media_type="image/svg+xml")


def _problem(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status = error.status_code
        message = error.detail
    else:
        status = 404 if isinstance(error, InputError) else 503
        message = masked(error)
    return TEMPLATES.page(
        request, "problem.html", status, code=status, message=message, refresh=status == 503
    )


def _routes_of(methods: Iterable[MethodPages | None]) -> list[Route]:
    return [Route(path, page) for method in methods for path, page in getattr(method, "ROUTES", {}).items()]


def _stored_routes() -> list[Route]:
    if not has_database():
        return []
    with reading() as connection:
        return _routes_of(all_pages(connection))


async def _plugged_in(scope: Scope, receive: Receive, send: Send) -> None:
    """Serves any other path. It asks the database each time, since a method may be new since the start."""
    await Router(await run_in_threadpool(_stored_routes))(scope, receive, send)


def create_app() -> ASGIApp:
    """The app shows the workspace that the environment names. Every route answers GET and HEAD only."""
    routes = [
        Route("/", pages.home),
        Route("/experiments/{name}", pages.experiment),
        Route("/rounds/{id:id}", pages.one_round),
        Route("/compare", comparison.comparison),
        Route("/search", search.results),
        Route("/style.css", _stylesheet),
        Route("/icon.svg", _icon),
        *_routes_of(map(pages_of, built_in_methods())),
    ]
    # Another site could otherwise point its own name at this address, and read the pages as its own.
    hosts = Middleware(TrustedHostMiddleware, allowed_hosts=[LOOPBACK, "localhost"], www_redirect=False)
    door = Middleware(Door, workspace=current_workspace())
    handlers = {HTTPException: _problem, LinealError: _problem}
    app = Starlette(routes=routes, middleware=[hosts, door], exception_handlers=handlers)
    app.router.default = _plugged_in
    return _with_headers(app)


def listen(port: int = 0) -> socket.socket:
    """A socket on loopback. Port 0 takes any that is free."""
    try:
        listening = socket.create_server((LOOPBACK, port))
    except OSError as error:
        raise InputError(
            f"Port {port} cannot be used: {error.strerror}. Choose another with --port."
        ) from None
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Otherwise each body waits 40 ms.
    return listening


def server() -> uvicorn.Server:
    """Run it with `.run([listen()])`."""
    config = uvicorn.Config(create_app(), log_level="warning", ws="none", lifespan="off", proxy_headers=False)
    return uvicorn.Server(config)


@click.command("ui")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="By default, any that is free.")
@click.option("--quiet", is_flag=True, hidden=True, help="For `lineal up`, whose log must hold no token.")
def ui_command(port: int, quiet: bool) -> None:
    """Serve the lineage browser on 127.0.0.1 until Ctrl-C. `lineal up` leaves it running instead.

    The address that it prints holds the workspace's token.
    """
    with listen(port) as listening, suppress(KeyboardInterrupt):
        if has_database():
            database()
        ready = server()
        if not quiet:
            click.echo(with_token(current_workspace(), "http://{}:{}".format(*listening.getsockname())))
        ready.run([listening])
