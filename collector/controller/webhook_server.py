"""The webhooks' listener. An API server has no credentials for a webhook, so it is known by the secret path."""

from collections.abc import Callable

from aiohttp import web

from collector.controller.assembly import Assembly

MAX_REVIEW_BYTES = 7 << 20  # Two objects of the API's 3 MiB, and the rest.


def webhook_app(assembly: Assembly, accepts: Callable[[str], bool]) -> web.Application:
    async def handle(request: web.Request) -> web.Response:
        frame = assembly.frames.get(request.match_info["feature"])
        if not (accepts(request.match_info["token"]) and frame):
            raise web.HTTPNotFound
        try:
            body = await request.read()
        except (web.HTTPRequestEntityTooLarge, web.RequestPayloadError, ConnectionError):
            body = b""
        return web.Response(body=assembly.admissions.answer(frame, body), content_type="application/json")

    app = web.Application(client_max_size=MAX_REVIEW_BYTES)
    app.router.add_post("/{token}/{feature}", handle)
    return app
