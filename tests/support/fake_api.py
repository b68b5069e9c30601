"""An API server's list and watch over real HTTP, for faults and orders of events that a real one will not give."""

import asyncio
import contextlib
import json

from aiohttp import web


def api_pod(name, namespace="shop", uid=None, resources=None, **metadata):
    return {
        "metadata": {"name": name, "namespace": namespace, "uid": uid or f"uid-{name}", **metadata},
        "spec": {"nodeName": "node-1", "containers": [{"name": "app", "resources": resources or {}}]},
    }


class FakeApi:
    """It has one node, node-1. Lists come in pages of two."""

    def __init__(self, folder):
        self.objects = {"pods": {}, "nodes": {}}
        self.requests = []  # The kind and the query of each.
        self.refusal = lambda kind, query: None  # Gives an HTTP status to answer with.
        self.writes = []  # Of each: "status", "eviction" or "events", and its body.
        self.write_refusal = lambda what, body: None  # Gives a response to answer with.
        self.token_file = folder / "token"
        self.kubeconfig = folder / "kubeconfig"
        self.version = 0
        self._watches = []
        self._log = []
        self.rotate_token("first")
        self.put("nodes", {"metadata": {"name": "node-1", "uid": "uid-node"}})

    def rotate_token(self, token):
        self.token = token
        self.token_file.write_text(token)

    def put(self, kind, item, *, silently=False):
        self._change(kind, "MODIFIED", item, silently)
        self.objects[kind][item["metadata"]["uid"]] = item

    def delete(self, kind, uid, *, silently=False):
        self._change(kind, "DELETED", self.objects[kind].pop(uid), silently)

    def send(self, kind, line):
        """To each open watch: an event, raw bytes, or None to end it."""
        for watched, queue in self._watches:
            if watched == kind:
                queue.put_nowait(line)

    def queries(self, kind, *, watch):
        return [query for asked, query in self.requests if asked == kind and ("watch" in query) == watch]

    def _change(self, kind, type, item, silently):
        self.version += 1
        item = item | {"metadata": item["metadata"] | {"resourceVersion": str(self.version)}}
        if not silently:
            self._log.append((self.version, kind, {"type": type, "object": item}))
            self.send(kind, self._log[-1][2])

    @contextlib.asynccontextmanager
    async def serving(self):
        app = web.Application()
        self._route(app.router)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        config = {
            "current-context": "lab",
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "agent"}}],
            "clusters": [{"name": "lab", "cluster": {"server": f"http://127.0.0.1:{runner.addresses[0][1]}"}}],
            "users": [{"name": "agent", "user": {"tokenFile": str(self.token_file)}}],
        }
        self.kubeconfig.write_text(json.dumps(config))
        try:
            yield self
        finally:
            await runner.cleanup()

    def _route(self, router):
        router.add_get("/api/v1/{kind}", self._answer)
        router.add_patch("/api/v1/nodes/node-1/{what}", self._write)
        router.add_patch("/api/v1/nodes/{what:node-1}", self._write)
        router.add_post("/api/v1/namespaces/{namespace}/pods/{pod}/{what}", self._write)
        router.add_post("/api/v1/namespaces/{namespace}/{what}", self._write)

    def _is_watched(self, request, event):
        return True

    async def _answer(self, request):
        kind, query = request.match_info["kind"], dict(request.query)
        if request.headers.get("Authorization") != f"Bearer {self.token}":
            return web.Response(status=401)
        self.requests.append((kind, query))
        if status := self.refusal(kind, query):
            return web.Response(status=status)
        if "watch" in query:
            return await self._watch(request, kind, int(query["resourceVersion"]))
        items = list(self.objects[kind].values())
        if kind == "nodes" and query["fieldSelector"] != "metadata.name=node-1":
            items = []
        return self._page(items, query)

    def _page(self, items, query):
        start = int(query.get("continue", 0))
        end = start + 2 if "limit" in query else len(items)
        position = {"resourceVersion": str(self.version), "continue": str(end) if end < len(items) else ""}
        return web.json_response({"metadata": position, "items": items[start:end]})

    async def _write(self, request):
        """An eviction is accepted, but its pod stays until the test removes it."""
        what, body = request.match_info["what"], await request.json()
        self.writes.append((what, body))
        if (refusal := self.write_refusal(what, body)) is not None:
            return refusal
        if what not in ("status", "node-1"):
            return web.json_response({}, status=201)
        node = self.objects["nodes"]["uid-node"]
        status = dict(node.get("status", {}))
        if annotations := body.get("metadata", {}).get("annotations"):
            metadata = node["metadata"]
            node = node | {"metadata": metadata | {"annotations": metadata.get("annotations", {}) | annotations}}
        for part, values in body.get("status", {}).items():
            status[part] = {key: value for key, value in (status.get(part, {}) | values).items() if value is not None}
        self.put("nodes", node | {"status": status})
        return web.json_response(node | {"status": status})

    async def _watch(self, request, kind, after):
        queue = asyncio.Queue()
        for version, changed, event in self._log:
            if version > after and changed == kind:
                queue.put_nowait(event)
        self._watches.append((kind, queue))
        response = web.StreamResponse()
        await response.prepare(request)
        while (line := await queue.get()) is not None:
            if not self._is_watched(request, line):
                continue
            await response.write(
                line if isinstance(line, bytes) else f"{json.dumps(line, ensure_ascii=False)}\n".encode()
            )
        return response
