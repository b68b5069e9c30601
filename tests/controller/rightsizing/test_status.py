"""What an autoscaler's status says, and how seldom it is written."""

import logging

import pytest

from tests.support.agent import until
from tests.support.autoscalers import AUTOSCALERS, OVERSIZED, autoscaler, proportional, replica
from tests.support.fake_cluster import merged
from tests.support.objects import container

UNCHANGED = (2000, 2048, 4000, 4096)


async def test_a_steady_cluster_is_not_written_to_even_by_a_new_leader(shop):
    shop.deploy("ab")
    shop.autoscale(autoscaler("web", "Auto", proportional()))
    async with shop.running():
        await until(lambda: len(shop.events("Resized")) == 2)
        await shop.passes()
        shop.api.writes.clear()
        await shop.passes()
        assert shop.controller.metric("cgpulse_rightsizing_recommended", resource="cpu") == 2
    async with shop.running():
        await shop.passes()
    assert {write.path.rpartition("/")[2] for write in shop.api.writes} <= {"token"}


async def test_another_controllers_entry_is_used_and_kept(shop):
    theirs = {"containerRecommendations": [{"containerName": "app", "target": {"cpu": "300m"}}]}
    entry = {"type": "Theirs", "lastUpdateTime": "2020-01-01T00:00:00Z", "recommendation": theirs}
    status = {"currentEstimators": [entry], "conditions": [{"type": "Theirs", "status": "True", "reason": "Fine"}]}
    shop.deploy()
    shop.autoscale(autoscaler("web", "Off", proportional(), {"type": "Theirs", "priority": 1}) | {"status": status})
    async with shop.running():
        await until(shop.targets)
    assert shop.targets() == {"app": {"cpu": "300m", "memory": "1Gi"}}
    first, second = shop.api.find(AUTOSCALERS, "web")["status"]["currentEstimators"]
    assert (first, second["type"], shop.conditions()["Theirs"]) == (entry, "Proportional", "Fine")


async def test_policies_choose_and_bound_containers(shop):
    shop.deploy("a", *(container(name, **OVERSIZED) for name in ("app", "log")))
    shop.autoscale(
        autoscaler("web", "Auto", proportional(), containerName="app", maxAllowed={"cpu": "600m"}, metricThresholds={})
    )
    async with shop.running():
        await until(lambda: shop.size() != UNCHANGED and shop.targets())
    assert shop.targets() == {"app": {"cpu": "600m", "memory": "1Gi"}}
    assert shop.api.find("pods", "web-a")["spec"]["containers"][1]["resources"] == OVERSIZED
    assert shop.conditions()["FieldsIgnored"] == "UnknownFields"


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ({"resourcePolicy": None}, "FailedValidation"),
        ({"targetRef": {"name": "nothing"}}, "FailedGetPodTemplate"),
        ({"targetRef": {"apiVersion": "apps.kruise.io/v1"}}, "FailedGetPodTemplate"),
    ],
)
async def test_an_object_that_is_amiss_says_so_and_recovers_with_its_history(shop, spec, reason):
    shop.deploy(days=2)
    shop.autoscale(sound := autoscaler(mode="Off"))
    async with shop.running():
        await until(shop.targets)
        shop.fleet.series.clear()
        shop.autoscale(merged(sound, {"spec": spec}))
        await until(lambda: shop.conditions() == {"Ready": reason} and shop.events(reason))
        assert not shop.targets()
        shop.autoscale(sound)
        await until(shop.targets)


@pytest.mark.parametrize(
    ("metric", "size"),
    [
        (None, (2000, 1024)),
        ({"resource": {"name": "memory", "target": {"type": "Utilization"}}}, (1000, 2048)),
        ({"containerResource": {"name": "cpu", "container": "app", "target": {"type": "Utilization"}}}, (2000, 1024)),
        ({"containerResource": {"name": "cpu", "container": "log", "target": {"type": "Utilization"}}}, (1000, 1024)),
        ({"resource": {"name": "cpu", "target": {"type": "AverageValue"}}}, (1000, 1024)),
    ],
)
async def test_what_a_horizontal_autoscaler_scales_on_by_utilisation_is_left_alone(shop, metric, size):
    shop.deploy(days=0)
    spec = {"scaleTargetRef": {"kind": "Deployment", "name": "web"}, "metrics": metric and [metric]}
    shop.put("horizontalpodautoscalers", {"metadata": {"name": "wide"}, "spec": spec})
    shop.autoscale(autoscaler("web", "Auto", proportional()))
    async with shop.running():
        await until(lambda: shop.size() != UNCHANGED and shop.targets())
        await shop.passes()
        assert shop.size()[:2] == shop.admitted_size(replica("web", "new", None))[:2] == size
    assert shop.conditions().get("ResourcesLeftAlone") == (None if size == (1000, 1024) else "ScaledHorizontally")


async def test_of_two_objects_for_one_pod_the_older_acts(shop):
    shop.deploy(days=0)
    for name, mode, ratio, year in (
        ("watcher", "Off", 0.1, 2020),
        ("old", "Auto", 0.5, 2021),
        ("new", "Auto", 0.25, 2022),
    ):
        shop.autoscale(
            autoscaler(name, mode, proportional(ratio), target="web"), creationTimestamp=f"{year}-01-01T00:00:00Z"
        )
    async with shop.running():
        await until(lambda: shop.targets("new"))
        await shop.passes()
        assert shop.size()[0] == shop.admitted_size(replica("web", "new", None))[0] == 1000
    assert [name for name in ("watcher", "old", "new") if "Conflict" in shop.conditions(name)] == ["new"]


async def test_a_dry_run_tells_each_thing_once_and_writes_nothing(shop, caplog):
    caplog.set_level(logging.INFO)
    shop.deploy("ab", days=0)
    shop.deploy("ab", app="api", days=0)
    shop.autoscale(autoscaler("web", "Auto", proportional()))
    shop.autoscale(autoscaler("api", "Recreate", proportional()))
    async with shop.running(rightsizing_mode="dry-run"):
        await until(lambda: "Dry run: Evicted" in caplog.text)
        await shop.passes()
    assert {write.path.rpartition("/")[2] for write in shop.api.writes} == {"token"}
    said = ("Recommends app cpu 1, app memory 1Gi", "Dry run: Set app: cpu request 1000m", "Dry run: Evicted")
    assert [caplog.text.count(each) for each in said] == [2, 2, 1]
