"""The advice as JSON or CSV, in cores and bytes. What is unknown is null, or an empty cell."""

import csv
import io
import json
from collections.abc import Mapping, Sequence

from collector.cli.recommend.advice import Advice, Prices, Total
from collector.cli.text import for_spreadsheet
from collector.policy.resources import RESOURCES, Resource

Record = dict[str, str | float | None]

_UNITS = {"cpu": "cores", "memory": "bytes"}


def of_container(advice: Advice, prices: Prices | None) -> Record:
    subject, sizings, throttling = advice.subject, advice.sizings, advice.throttling
    return {
        "series": subject.series,
        **_amounts("", {name: sizings[name].recommended for name in RESOURCES}),
        "status": "gone" if advice.is_gone else "ok" if advice.has_answer else "not enough data",
        "confidence": advice.confidence,
        "namespace": subject.namespace or None,
        "kind": subject.kind or None,
        "workload": None if subject.is_bare else subject.name,
        "container": subject.container or None,
        "workload_is_guessed": advice.is_guessed,
        "replicas": _rounded(advice.replicas, 4),
        **_amounts("current_", {name: sizings[name].current for name in RESOURCES}),
        **_amounts("limit_", {name: sizings[name].limit for name in RESOURCES}),
        **_amounts("new_limit_", {name: sizings[name].new_limit for name in RESOURCES}),
        **_amounts("saving_", {name: advice.saving(name) for name in RESOURCES}),
        "saving_per_month": prices and _rounded(advice.money(prices), 2),
        **_amounts("estimate_", {name: sizings[name].estimate for name in RESOURCES}),
        **_amounts("peak_", {name: sizings[name].peak for name in RESOURCES}),
        **{f"{name}_estimator": sizings[name].estimator for name in RESOURCES},
        **{f"{name}_reason": sizings[name].reason for name in RESOURCES},
        **{f"{name}_held": sizings[name].held for name in RESOURCES},
        "history_seconds": round(advice.history_seconds),
        "pods_seen": advice.pods_seen,
        "oom_kills": advice.oom_kills,
        "throttled_ratio": throttling and _rounded(throttling.share, 4),
        "unthrottled_limit_cpu_cores": throttling and _in_base_unit("cpu", throttling.limit_to_end_it),
    }


def of_namespace(namespace: str, total: Total, prices: Prices | None) -> Record:
    record: Record = {"namespace": namespace or None, "containers": total.containers, "counted": total.counted}
    for field in ("current", "recommended", "saving", "freed", "added"):
        record |= _amounts(f"{field}_", {name: getattr(total.sums[name], field, None) for name in RESOURCES})
    return record | {"saving_per_month": prices and _rounded(total.money(prices), 2)}


def as_json(records: Sequence[Record]) -> str:
    return json.dumps(records, indent=2) + "\n"


def as_csv(records: Sequence[Record]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows(records[:1])
    for record in records:
        writer.writerow(for_spreadsheet(cell) if isinstance(cell, str) else cell for cell in record.values())
    return text.getvalue()


def _amounts(prefix: str, amounts: Mapping[Resource, float | None]) -> Record:
    return {f"{prefix}{name}_{_UNITS[name]}": _in_base_unit(name, amount) for name, amount in amounts.items()}


def _in_base_unit(resource: Resource, amount: float | None) -> float | None:
    if amount is None:
        return None
    return _rounded(amount / 1000, 6) if resource == "cpu" else round(amount)


def _rounded(number: float | None, places: int) -> float | None:
    return None if number is None else round(number, places) + 0  # Adding zero makes -0.0 plain.
