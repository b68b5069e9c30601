"""TimeSeriesPrediction objects: the one that lending may read, and those that this agent answers."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any

from collector.actuator.actuator import Actuator, Decision, WriteFailed
from collector.actuator.api import ApiWriter, refusal
from collector.config import Colocation
from collector.errors import UserError
from collector.kube.mirror import Mirror
from collector.kube.reflector import Reflector
from collector.loops.pacing import wait_for_event
from collector.managers.forecaster import Forecaster
from collector.managers.view import View
from collector.policy import predictions
from collector.policy.pods import Json
from collector.policy.resources import UNSTATED, Stated

MAX_SERVED = 16
FIRST_ANSWER_SECONDS = 10.0
_KIND = "timeseriespredictions"


class Predictions:
    def __init__(
        self, view: View, actuator: Actuator, api: ApiWriter, forecaster: Forecaster, settings: Colocation, node: str
    ) -> None:
        self._view = view
        self._actuator = actuator
        self._api = api
        self._forecaster = forecaster
        self._settings = settings
        self._node_name = node
        self._problems = view.session.problems
        self._read = Mirror[Json]()
        self._was_answered = asyncio.Event()
        self._read.on_sync_changed.append(self._was_answered.set)
        self._served = Mirror[Json]()
        self._unwritten: dict[str, Json] = {}  # By uid: the statuses that a dry run would have written.

    def loops(self) -> list[Callable[[], Coroutine[Any, Any, None]]]:
        reading = [self._follow_ours] if self._settings.forecast == "prediction" else []
        return [*reading, *((self._follow_served, self._serve) if self._settings.serve_predictions else ())]

    async def wait_for_first_answer(self) -> None:
        """Or each start would lend by the history for a while, though the object may say to lend less."""
        if self._settings.forecast == "prediction":
            await wait_for_event(self._was_answered, FIRST_ANSWER_SECONDS)

    def peak(self) -> Stated:
        """Unstated where the object is missing, not ready or out of date."""
        for each in self._ours(self._read, "prediction to read"):
            return predictions.predicted_peak(each, time.time())
        return UNSTATED

    async def _follow_ours(self) -> None:
        namespace, _, name = self._for_node(self._settings.prediction).partition("/")
        await self._follow(self._read, f"namespaces/{namespace}/{_KIND}", fields=f"metadata.name={name}")

    async def _follow_served(self) -> None:
        await self._follow(self._served, _KIND, labels=self._for_node(self._settings.serve_predictions or ""))

    async def _follow(self, mirror: Mirror[Json], path: str, fields: str = "", labels: str = "") -> None:
        def report() -> None:
            if mirror.failure and not mirror.failure.startswith("HTTP 404"):  # The CRD may come later.
                cure = f"Check the selector, and let the agent list and watch {_KIND}."
                self._problems.report(path, f"Cannot watch TimeSeriesPrediction objects ({mirror.failure}). {cure}")
            else:
                self._problems.clear(path)

        mirror.on_sync_changed.append(report)
        client = self._view.cluster.client
        await Reflector(client, f"{predictions.API_PATH}/{path}", fields, _essentials, mirror, labels).run()

    async def _serve(self) -> None:
        while True:
            for each in self._ours(self._served, "predictions to serve") if self._served.is_synced else ():
                await self._answer(each)
            await asyncio.sleep(self._settings.forecast_refresh)

    async def _answer(self, prediction: Json) -> None:
        uid = prediction["metadata"]["uid"]
        self._unwritten = {key: status for key, status in self._unwritten.items() if key in self._served.items}
        prediction = {**prediction, "status": self._unwritten.get(uid, prediction["status"])}
        if not predictions.needs_serving(prediction, time.time()):
            return
        bounds = await self._forecaster.bounds(2 * predictions.window(prediction))
        status = predictions.served_status(prediction, lambda resource, span: bounds[resource], time.time())
        if status == prediction["status"]:
            return

        async def write() -> None:
            reply = await self._api.patch_prediction_status(prediction, status)
            if reply.status not in (404, 409) and (cause := refusal(reply, f"patch {_KIND}/status")):
                raise WriteFailed(cause)

        name = "{namespace}/{name}".format_map(prediction["metadata"])
        reason = f"Answering the TimeSeriesPrediction {name}. {status['conditions'][0]['message']}".rstrip(".")
        await self._actuator.carry_out(Decision("prediction", self._view.root, reason), write)
        if self._actuator.is_dry_run:
            self._unwritten[uid] = status

    def _ours(self, mirror: Mirror[Json], topic: str) -> list[Json]:
        found, trouble = [], ""
        for each in mirror.items.values():
            try:
                if self._view.node and predictions.targets_node(each, self._view.node):
                    found.append(each)
            except UserError as error:
                trouble = str(error)
        if len(found) > MAX_SERVED:
            trouble = f"{len(found)} TimeSeriesPrediction objects ask about this node. Keep at most {MAX_SERVED}."
        if trouble:
            self._problems.report(topic, trouble)
        else:
            self._problems.clear(topic)
        return found[:MAX_SERVED]

    def _for_node(self, text: str) -> str:
        return text.replace("{node}", self._node_name)


def _essentials(prediction: Json) -> Json:
    metadata = {key: prediction["metadata"][key] for key in ("namespace", "name", "uid", "resourceVersion")}
    return {"metadata": metadata, "spec": prediction.get("spec") or {}, "status": prediction.get("status") or {}}
