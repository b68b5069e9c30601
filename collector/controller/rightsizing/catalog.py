"""The mirrors that right-sizing reads, and which autoscalers select a pod."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from collector.controller.feature import Frame
from collector.controller.mirrors import Index
from collector.controller.rightsizing.objects import TARGET_GROUPS, Autoscaler, Template
from collector.kube.mirror import Mirror
from collector.policy.limit_ranges import LimitRanges
from collector.policy.pods import Json, Pod, Workload
from collector.policy.quotas import Quota
from collector.policy.resources import PROFILES, Resource
from collector.policy.rightsizing.allowance import Allowance
from collector.policy.rightsizing.horizontal import Horizontal
from collector.policy.rightsizing.spec import API_PATH, TargetKey

_Words = tuple[str, ...]


class Catalog:
    def __init__(self, frame: Frame) -> None:
        collection = frame.mirrors.collection
        self.profile = PROFILES[frame.settings.colocation.profile]
        self.pods = frame.mirrors.pods()
        self.nodes = frame.mirrors.nodes() if frame.settings.amplification.mode == "active" else None
        self.autoscalers = collection(f"{API_PATH}/effectiveverticalpodautoscalers", Autoscaler.from_api)
        self.templates: dict[TargetKey, Template] = {}
        self._group = frame.settings.sharing.group
        self._by_target = Index(self.autoscalers, lambda each: each.target)
        # By namespace, the keys of matchLabels and their values. So a pod costs a lookup for each set of keys in use.
        self._by_labels: dict[str, dict[_Words, dict[_Words, set[TargetKey]]]] = {}
        horizontals = collection("apis/autoscaling/v2/horizontalpodautoscalers", Horizontal.from_api)
        ranges = collection("api/v1/limitranges", _read_limit_range)
        quotas = collection("api/v1/resourcequotas", Quota.from_api)
        self._horizontals = Index(horizontals, lambda each: each.target)
        self._ranges = Index(ranges, lambda each: each[0])
        self._quotas = Index(quotas, lambda each: each.namespace)
        self.mirrors: list[Mirror[Any]] = [self.autoscalers, horizontals, ranges, quotas]
        for kind, group in TARGET_GROUPS.items():
            labels = "!pod-template-hash" if kind == "ReplicaSet" else ""  # A Deployment's are many, and not targets.
            view = functools.partial(Template.from_api, kind)
            self.mirrors.append(collection(f"apis/{group}/v1/{kind.lower()}s", view, labels=labels))
            self.mirrors[-1].on_changed.append(self._file)

    def selecting(self, namespace: str, labels: Mapping[str, str], workload: Workload) -> list[Autoscaler]:
        """The oldest first."""
        found = [
            autoscaler
            for key in self._candidates(namespace, labels, workload)
            if (autoscalers := self._by_target[key]) and self.templates[key].selects(labels, workload)
            for autoscaler in autoscalers
        ]
        return sorted(found, key=lambda each: each.seniority) if len(found) > 1 else found

    def sizer_of(self, pod: Pod) -> Autoscaler | None:
        """The one object that may change the pod."""
        if self.is_exempt(pod):
            return None
        selecting = self.selecting(pod.namespace, pod.labels, pod.workload)
        return next((each for each in selecting if each.mode != "Off"), None)

    def is_exempt(self, pod: Pod) -> bool:
        return pod.is_borrower or (self._group is not None and pod in self._group)

    def horizontal_on(self, target: TargetKey, container: str, resource: Resource) -> Horizontal | None:
        return next((each for each in self._horizontals[target] if each.scales_on(container, resource)), None)

    def allowance(self, namespace: str) -> Allowance:
        return Allowance(LimitRanges.joined(each for _, each in self._ranges[namespace]), self._quotas[namespace])

    def _candidates(self, namespace: str, labels: Mapping[str, str], workload: Workload) -> Iterator[TargetKey]:
        if workload.kind == "CronJob" and (key := TargetKey(namespace, *workload)) in self.templates:
            yield key
        for keys, by_values in self._by_labels.get(namespace, {}).items():
            yield from by_values.get(tuple(labels.get(key, "") for key in keys), ())

    def _file(self, old: Template | None, new: Template | None) -> None:
        if old and self.templates.get(old.key) is old:  # After an outage its successor may have been filed first.
            self._unfile(old)
        if new:
            if earlier := self.templates.get(new.key):
                self._unfile(earlier)
            self.templates[new.key] = new
            if new.key.kind != "CronJob":
                keys, values = _parted(new)
                self._by_labels.setdefault(new.key.namespace, {}).setdefault(keys, defaultdict(set))[values].add(
                    new.key
                )

    def _unfile(self, old: Template) -> None:
        del self.templates[old.key]
        if old.key.kind != "CronJob":
            keys, values = _parted(old)
            by_keys = self._by_labels[old.key.namespace]
            by_keys[keys][values].remove(old.key)
            if not by_keys[keys][values]:
                del by_keys[keys][values]
            if not by_keys[keys]:
                del by_keys[keys]
            if not by_keys:
                del self._by_labels[old.key.namespace]


def _parted(template: Template) -> tuple[_Words, _Words]:
    return tuple(key for key, _ in template.labels), tuple(value for _, value in template.labels)


def _read_limit_range(item: Json) -> tuple[str, LimitRanges]:
    return item["metadata"]["namespace"], LimitRanges.from_api(item)
