"""A fake API with any collection and any write, and the controller's features on it, in the test's own loop."""

import asyncio
import base64
import collections
import contextlib
import copy
import json
import re
from typing import NamedTuple

from aiohttp import web

from collector.config import ControllerSettings, load
from collector.controller.assembly import Assembly
from collector.controller.feature import FEATURES
from collector.kube.api import connect_plainly
from collector.loops.problems import Problems
from tests.support.fake_api import FakeApi

_PATH = re.compile(r"/(?:api/v1|apis/[^/]+/[^/]+)(?:/namespaces/([^/]+))?/([^/]+)(?:/([^/]+))?(?:/([^/]+))?")


class Write(NamedTuple):
    method: str
    path: str
    body: object
    content_type: str


def merged(old, patch, by_name=False):
    """A merge patch. With `by_name`, lists of named things are merged as a strategic one does containers."""
    if by_name and isinstance(patch, list) and old and all("name" in each for each in (*old, *patch)):
        patches = {each["name"]: each for each in patch}
        return [merged(each, patches.get(each["name"], {}), by_name) for each in old]
    if not isinstance(patch, dict):
        return patch
    old = old if isinstance(old, dict) else {}
    changed = {key: merged(old.get(key), value, by_name) for key, value in patch.items()}
    return {key: value for key, value in (old | changed).items() if value is not None}


def patched(item, operations):
    """A JSON patch of add, replace and remove."""
    root = {"": copy.deepcopy(item)}
    for operation in operations:
        *parents, last = (part.replace("~1", "/").replace("~0", "~") for part in operation["path"].split("/"))
        place = root
        for part in parents:
            place = place[int(part) if isinstance(place, list) else part]
        last = int(last) if isinstance(place, list) else last
        if operation["op"] == "remove":
            del place[last]
        elif operation["op"] != "test":
            place[last] = operation["value"]
    return root[""]


def _selects(request, item):
    """Selectors of equality only."""
    metadata = item["metadata"]
    fields = {f"metadata.{key}": metadata.get(key) for key in ("name", "namespace")}
    fields["spec.nodeName"] = item.get("spec", {}).get("nodeName")
    return _PATH.fullmatch(request.path)[1] in (None, metadata.get("namespace")) and all(
        known.get(term.partition("=")[0]) == term.partition("=")[2]
        for selector, known in (("fieldSelector", fields), ("labelSelector", metadata.get("labels", {})))
        for term in request.query.get(selector, "").split(",")
        if re.fullmatch("[^=!]+=[^=]*", term)
    )


class FakeCluster(FakeApi):
    """Collections go by their plural: `put("configmaps", ...)`. Writes are kept in `writes`, and applied.

    `write_refusal(write)` may give a response to answer with. An eviction is accepted, but its pod stays.
    """

    def __init__(self, folder):
        super().__init__(folder)
        self.objects = collections.defaultdict(dict, self.objects)
        self.write_refusal = lambda write: None
        self.git_version = "v1.34.3"

    def put(self, kind, item, **options):
        metadata = item["metadata"] | {"resourceVersion": str(self.version + 1)}
        metadata.setdefault("uid", f"uid-{metadata['name']}")
        super().put(kind, item | {"metadata": metadata}, **options)

    def find(self, kind, name, namespace=None):
        for item in self.objects[kind].values():
            if item["metadata"]["name"] == name and namespace in (None, item["metadata"].get("namespace")):
                return item
        return None

    def written(self, suffix):
        """The bodies sent to paths that end so, such as "/resize" or "/events"."""
        return [write.body for write in self.writes if write.path.endswith(suffix)]

    def _route(self, router):
        router.add_route("*", "/{path:.*}", self._handle)

    def _is_watched(self, request, event):
        return (
            not isinstance(event, dict) or event["type"] in ("ERROR", "BOOKMARK") or _selects(request, event["object"])
        )

    async def _handle(self, request):
        if request.path == "/version":
            return web.json_response({"gitVersion": self.git_version})
        namespace, kind, name, subresource = _PATH.fullmatch(request.path).groups()
        query = dict(request.query)
        if request.method == "GET":
            self.requests.append((kind, query))
            if status := self.refusal(kind, query):
                return web.Response(status=status)
            if "watch" in query:
                return await self._watch(request, kind, int(query["resourceVersion"]))
            if not name:
                return self._page([each for each in self.objects[kind].values() if _selects(request, each)], query)
        else:
            write = Write(request.method, request.path, await request.json(), request.content_type)
            self.writes.append(write)
            if (refusal := self.write_refusal(write)) is not None:
                return refusal
        item = self.find(kind, name or write.body["metadata"]["name"], namespace)
        if name and not item:
            return web.json_response({"message": "not found", "details": {"name": name}}, status=404)
        if request.method == "GET" or subresource == "eviction":
            return web.json_response(item)
        if request.method == "DELETE":
            self.delete(kind, item["metadata"]["uid"])
            return web.json_response({})
        return self._store(kind, namespace, item, write)

    def _store(self, kind, namespace, item, write):
        if isinstance(write.body, list):
            new = patched(item, write.body)
        elif write.method == "PATCH":
            new = merged(item, write.body, "strategic" in write.content_type)
        else:
            new = merged(write.body, {"metadata": {"namespace": namespace}})
        if item and any(new["metadata"].get(key) != item["metadata"][key] for key in ("uid", "resourceVersion")):
            return web.json_response({"message": "conflict"}, status=409)
        self.put(kind, new)
        return web.json_response(self.find(kind, new["metadata"]["name"], namespace))


def review(kind, item, old=None, *, dry_run=False):
    request = {
        "uid": "review-1",
        "kind": {"group": "", "version": "v1", "kind": kind},
        "namespace": item.get("metadata", {}).get("namespace", ""),
        "operation": "UPDATE" if old else "CREATE",
        "object": item,
        "oldObject": old,
        "dryRun": dry_run,
    }
    return json.dumps({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request}).encode()


def admitted(item, answer):
    """The object as the API server would go on with it."""
    response = json.loads(answer)["response"]
    assert response["allowed"]
    return patched(item, json.loads(base64.b64decode(response["patch"]))) if "patch" in response else item


class Controlled(Assembly):
    is_leader = True

    def admit(self, feature, kind, item, old=None, *, dry_run=False):
        return admitted(item, self.admissions.answer(self.frames[feature], review(kind, item, old, dry_run=dry_run)))

    def metric(self, name, **labels):
        return self.registry.get_sample_value(name, labels)


@contextlib.asynccontextmanager
async def controlling(api, *, features=FEATURES, leads=True, **flags):
    """One replica with no Lease or listener, on a serving API. Flags go by their keys: sharing_mode="active"."""
    settings = load(ControllerSettings, {"write_rate": "1000"} | {key: str(text) for key, text in flags.items()}, {})
    async with connect_plainly(api.kubeconfig) as client, asyncio.TaskGroup() as group:
        controller = Controlled(settings, client, Problems(), lambda: 10 * controller.is_leader, features)
        controller.is_leader = leads
        tasks = [group.create_task(loop()) for loop in (controller.follow, *([controller.lead] if leads else ()))]
        yield controller
        for task in tasks:
            task.cancel()
