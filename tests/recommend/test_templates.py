"""What the cluster's other objects make of a target."""

import asyncio
import contextlib

import httpx2
import pytest

from collector.cli.recommend.fitting import Fit, fit
from collector.cli.recommend.inventory import Inventory
from collector.cli.recommend.tracks import Spec
from collector.kube import admin
from collector.policy.rightsizing.resize import LimitGuards

LARGE = {"cpu": "2", "memory": "4Gi"}
SHARING = {
    "objectSelector": {"matchLabels": {"app": "web"}},
    "namespaceSelector": {
        "matchExpressions": [
            {"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": ["kube-system", "bank"]},
            {"key": "kubernetes.io/metadata.name", "operator": "In", "values": ["shop"]},
        ]
    },
}


def in_shop(**spec):
    return {"metadata": {"name": "web", "namespace": "shop"}, "spec": spec}


def deployment(*others, namespace="shop", app="web", annotations=None, **resources):
    containers = [{"name": "app", "resources": resources or {"requests": LARGE}}, *others]
    template = {"metadata": {"labels": {"app": app}, "annotations": annotations}, "spec": {"containers": containers}}
    return {"metadata": {"name": "web", "namespace": namespace}, "spec": {"template": template}}


@pytest.fixture
def cpu_of(monkeypatch):
    """What comes of a target of 500m. A collection of None is forbidden."""

    def cpu_of(workload, **collections):
        def answer(request):
            items = (collections | {"deployments": [workload]}).get(request.url.path.rpartition("/")[2], [])
            return httpx2.Response(
                403 if items is None else 200, json={"metadata": {"resourceVersion": "1"}, "items": items}
            )

        @contextlib.asynccontextmanager
        async def as_user(kubectl):
            async with httpx2.AsyncClient(transport=httpx2.MockTransport(answer), base_url="http://api") as client:
                yield admin.AdminApi(client)

        monkeypatch.setattr(admin, "as_user", as_user)
        (template,) = asyncio.run(Inventory(None, (), print, is_required=False)._read(None)).values()
        app = template.container("app")
        return fit("app", "cpu", 500, Spec(app.requests, app.limits), template, LimitGuards())

    return cpu_of


def test_only_members_of_a_sharing_group_are_left_to_it(cpu_of):
    sharing = {"mutatingwebhookconfigurations": [{"webhooks": [SHARING]}]}
    assert cpu_of(deployment(), **sharing).held == "its sharing group sizes it"
    assert cpu_of(deployment(app="db"), **sharing) == cpu_of(deployment(namespace="bank"), **sharing) == Fit(500)


def test_the_view_role_is_enough(cpu_of):
    assert cpu_of(deployment(), mutatingwebhookconfigurations=None) == Fit(500)


@pytest.mark.parametrize(
    ("target", "is_held"),
    [
        ({"type": "Utilization"}, True),
        ({"type": "Value", "averageUtilization": 70}, True),
        ({"type": "AverageValue", "averageValue": "1"}, False),
    ],
)
def test_a_request_that_an_autoscaler_divides_by_stays(cpu_of, target, is_held):
    metrics = [{"resource": {"name": "cpu", "target": target}}]
    autoscaler = in_shop(scaleTargetRef={"kind": "Deployment", "name": "web"}, metrics=metrics)
    assert bool(cpu_of(deployment(), horizontalpodautoscalers=[autoscaler]).held) == is_held


def test_exclusive_cpus_stay(cpu_of):
    assert "exclusive" in cpu_of(deployment(annotations={"qos.gocrane.io/cpu-manager": "exclusive"})).held


def test_the_class_is_that_of_the_whole_pod_after_the_defaults_of_all_limit_ranges(cpu_of):
    assert "Guaranteed" in cpu_of(deployment(limits=LARGE)).held
    assert cpu_of(deployment({"name": "proxy"}, limits=LARGE)) == Fit(500)
    ranges = [
        in_shop(limits=[{"type": "Container", "default": {name: size}, "defaultRequest": {name: size}}])
        for name, size in LARGE.items()
    ]
    assert "Guaranteed" in cpu_of(deployment({"name": "proxy"}, limits=LARGE), limitranges=ranges).held


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"type": "Container", "min": {"cpu": "700m"}}, (700, None)),
        ({"type": "Container", "maxLimitRequestRatio": {"cpu": "4"}}, (1001, None)),
        ({"type": "Pod", "min": {"cpu": "1"}}, (500, "a LimitRange would refuse the pod")),
    ],
)
def test_a_request_stays_within_the_limit_ranges(cpu_of, rule, expected):
    fitted = cpu_of(deployment(requests=LARGE, limits={"cpu": "4"}), limitranges=[in_shop(limits=[rule])])
    assert (fitted.request, fitted.held) == expected
    assert "LimitRange" in (fitted.note or fitted.held)
