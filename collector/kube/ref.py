"""Names one object of the API, and its writer."""

from typing import NamedTuple
from urllib.parse import quote

from collector.policy.pods import Json, Pod

FIELD_MANAGER = "cgpulse"  # By it a cleanup knows what cgpulse wrote.


class Ref(NamedTuple):
    api_version: str
    kind: str  # Its plural must be the lower case with an s.
    namespace: str  # Empty for a cluster-wide object.
    name: str
    uid: str = ""

    @classmethod
    def pod(cls, pod: Pod) -> "Ref":
        return cls("v1", "Pod", pod.namespace, pod.name, pod.uid)

    @classmethod
    def node(cls, name: str, uid: str = "") -> "Ref":
        return cls("v1", "Node", "", name, uid)

    @classmethod
    def of(cls, api_version: str, kind: str, item: Json) -> "Ref":
        """The items of a list do not say their own kind."""
        metadata = item["metadata"]
        return cls(api_version, kind, metadata.get("namespace", ""), metadata["name"], metadata.get("uid", ""))

    @property
    def plural(self) -> str:
        return f"{self.kind.lower()}s"

    @property
    def collection(self) -> str:
        namespace = f"namespaces/{quote(self.namespace, safe='')}/" if self.namespace else ""
        return f"{'apis' if '/' in self.api_version else 'api'}/{self.api_version}/{namespace}{self.plural}"

    @property
    def path(self) -> str:
        return f"{self.collection}/{quote(self.name, safe='')}"

    @property
    def as_owner(self) -> Json:
        """An entry of `ownerReferences`."""
        return {"apiVersion": self.api_version, "kind": self.kind, "name": self.name, "uid": self.uid}

    def __str__(self) -> str:
        return f"{self.kind} {self.namespace}/{self.name}" if self.namespace else f"{self.kind} {self.name}"
