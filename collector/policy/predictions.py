"""Reading and serving crane's TimeSeriesPrediction objects. Times are Unix seconds."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from collector.errors import UserError
from collector.policy.nodes import Node
from collector.policy.pods import Json, api_time
from collector.policy.quantity import BadQuantity, parse_quantity
from collector.policy.resources import PER_BASE_UNIT, RESOURCES, Resource, Stated

API_PATH = "apis/prediction.crane.io/v1alpha1"
DEFAULT_WINDOW = 3600
_MAX_STEPS = 120  # Keeps the object small whatever its window.

Predict = Callable[[Resource, int], int | None]  # A bound on the peak over the coming so many seconds, or None.


def targets_node(prediction: Json, node: Node) -> bool:
    name = ((prediction.get("spec") or {}).get("targetRef") or {}).get("name")
    if not name:
        own_name = (prediction.get("metadata") or {}).get("name", "")
        raise UserError(f"The TimeSeriesPrediction {own_name!r} has no spec.targetRef.name. Set it to a node's name.")
    return bool(name == node.name or name in node.addresses)


def window(prediction: Json) -> int:
    seconds = (prediction.get("spec") or {}).get("predictionWindowSeconds")
    return seconds if isinstance(seconds, int) and seconds > 0 else DEFAULT_WINDOW


def predicted_peak(prediction: Json, now: float) -> Stated:
    """The highest ready value within the window."""
    end = now + window(prediction)

    def peak(resource: Resource) -> int | None:
        values = (
            _amount(resource, sample.get("value"))
            for metric in _served(prediction)
            if metric.get("resourceIdentifier") == resource and metric.get("ready") is True
            for time, sample in _samples(metric)
            if now <= time <= end
        )
        return max((value for value in values if value is not None), default=None)

    return Stated(peak("cpu"), peak("memory"))


def needs_serving(prediction: Json, now: float) -> bool:
    """Whether some metric is unanswered, or one that we can answer no longer reaches the end of the window."""
    served = {metric.get("resourceIdentifier"): metric for metric in _served(prediction)}
    if served.keys() != {metric.get("resourceIdentifier", "") for metric in _asked(prediction)}:
        return True
    end = now + window(prediction)
    return any(
        not any(time >= end for time, _ in _samples(served[metric.get("resourceIdentifier", "")]))
        for metric in _asked(prediction)
        if _queried(metric)
    )


def served_status(prediction: Json, predict: Predict, now: float) -> dict[str, Any]:
    """The object's status. It equals the present one for as long as there is no forecast, so compare before writing."""
    span = 2 * window(prediction)
    steps = min(max(2, span // 60), _MAX_STEPS)
    times = [math.ceil(now) + span * step // steps for step in range(steps + 1)]
    metrics = []
    for metric in _asked(prediction):
        resource = _queried(metric)
        bound = predict(resource, span) if resource else None
        series = []
        if resource and bound is not None:
            # A reader takes the peak of any stretch of the span, so each sample is the bound for all of it.
            value = f"{bound / PER_BASE_UNIT[resource]:.5f}"
            series = [{"labels": [], "samples": [{"timestamp": time, "value": value} for time in times]}]
        identifier = metric.get("resourceIdentifier", "")
        metrics.append({"resourceIdentifier": identifier, "ready": bool(series), "prediction": series})
    return {"predictionMetrics": metrics, "conditions": [_ready_condition(prediction, metrics, now)]}


def _ready_condition(prediction: Json, metrics: list[dict[str, Any]], now: float) -> dict[str, str]:
    ready = sum(metric["ready"] for metric in metrics)
    reason = "PredictFailed" if not ready else "PredictSucceed" if ready == len(metrics) else "PredictPartial"
    status = str(reason == "PredictSucceed")
    changed_at = api_time(now)
    for condition in (prediction.get("status") or {}).get("conditions") or ():
        if condition.get("type") == "Ready" and condition.get("status") == status:
            changed_at = condition.get("lastTransitionTime") or changed_at
    message = f"{ready} of {len(metrics)} metrics are forecast. Only a ResourceQuery for cpu or memory can be."
    return {"type": "Ready", "status": status, "reason": reason, "message": message, "lastTransitionTime": changed_at}


def _asked(prediction: Json) -> list[Json]:
    return (prediction.get("spec") or {}).get("predictionMetrics") or []


def _served(prediction: Json) -> list[Json]:
    return (prediction.get("status") or {}).get("predictionMetrics") or []


def _queried(metric: Json) -> Resource | None:
    asked = metric.get("resourceQuery") if metric.get("type") == "ResourceQuery" else None
    return next((resource for resource in RESOURCES if resource == asked), None)


def _samples(metric: Json) -> Iterator[tuple[float, Json]]:
    for series in metric.get("prediction") or ():
        for sample in series.get("samples") or ():
            if isinstance(time := sample.get("timestamp"), int | float):
                yield time, sample


def _amount(resource: Resource, value: object) -> int | None:
    text = str(value).strip()
    try:
        # Exact, since 4.001 * 1000 is above 4001 as a float. A suffix such as Gi makes it no number.
        number = parse_quantity(text) if text[-1:].isdigit() else -1
    except BadQuantity:
        return None
    return math.ceil(number * PER_BASE_UNIT[resource]) if number >= 0 else None
