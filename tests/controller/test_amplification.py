"""The controller's amplification on a fake API, which calls no webhook by itself."""

import asyncio
import json
import logging

import pytest
from aiohttp import web

from collector.controller import amplification
from collector.policy.amplified_status import AMPLIFIED_ANNOTATION, RATIO_ANNOTATION
from collector.policy.node_configs import AMPLIFICATION_KEY, NORMALIZATION_KEY
from collector.policy.nodes import NORMALIZATION_ANNOTATION, RAW_ALLOCATABLE_ANNOTATION
from collector.policy.normalization import CPU_INFO_ANNOTATION, CpuInfo
from tests.support.agent import until
from tests.support.fake_api import api_pod
from tests.support.fake_cluster import controlling, merged

DOUBLED = {
    NORMALIZATION_ANNOTATION: "1.00",
    RATIO_ANNOTATION: '{"cpu":2.00}',
    RAW_ALLOCATABLE_ANNOTATION: '{"cpu":"8","memory":"1Gi"}',
    AMPLIFIED_ANNOTATION: '{"cpu":"16","memory":"1Gi"}',
}


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(amplification, "FIRST_PAUSE_SECONDS", 0.01)


def node_json(cpu="8", annotations=None, name="node-1"):
    metadata = {"name": name, "uid": "uid-node" if name == "node-1" else name, "annotations": annotations or {}}
    return {"metadata": metadata, "status": {"allocatable": {"cpu": cpu, "memory": "1Gi"}}}


def configure(api, cpu=None, **data):
    if cpu:
        data[AMPLIFICATION_KEY] = json.dumps({"enable": True, "resourceAmplificationRatio": {"cpu": cpu}})
    api.put("configmaps", {"metadata": {"name": "cgpulse-amplification", "namespace": "cgpulse"}, "data": data})


def annotations(api, name="node-1"):
    return api.find("nodes", name)["metadata"].get("annotations", {})


def events(api, reason):
    return [event for event in api.written("/events") if event["reason"] == reason]


def amplifying(api, mode="active"):
    return controlling(api, amplification_mode=mode)


def nodes_that_are(controller, state):
    return controller.metric("cgpulse_amplification_nodes", state=state)


async def test_the_ratios_follow_the_config_map_and_the_nodes_cpu_in_one_patch_each(api):
    normalization = json.dumps({"enable": True, "ratioModel": {"X": {"baseRatio": 1.2}}})
    configure(api, **{NORMALIZATION_KEY: normalization})
    async with amplifying(api) as controller:
        await until(lambda: events(api, "CPUNormalizationFailed"))
        assert (annotations(api), nodes_that_are(controller, "failed")) == ({}, 1)
        api.put(
            "nodes", {"metadata": node_json(annotations={CPU_INFO_ANNOTATION: CpuInfo("X").annotation})["metadata"]}
        )
        await until(lambda: nodes_that_are(controller, "amplified") == 1)
        api.delete("configmaps", "uid-cgpulse-amplification")
        await until(lambda: nodes_that_are(controller, "raw") == 1 and len(events(api, "AmplificationChanged")) == 2)
    patches = [each["metadata"]["annotations"] for each in api.written("/nodes/node-1/status")]
    assert list(map(json.loads, dict.fromkeys(map(json.dumps, patches)))) == [
        {NORMALIZATION_ANNOTATION: "1.20", RATIO_ANNOTATION: '{"cpu":1.20}'},
        {NORMALIZATION_ANNOTATION: "1.00", RATIO_ANNOTATION: None},
    ]


async def test_bad_json_is_told_on_the_config_map_and_a_new_node_gets_the_last_good_ratio(api):
    api.put("nodes", node_json("16", DOUBLED))
    configure(api, 2)
    async with amplifying(api) as controller:
        await until(lambda: nodes_that_are(controller, "amplified") == 1)
        configure(api, **{AMPLIFICATION_KEY: "{"})
        await until(lambda: events(api, "ResourceAmplificationCfgUnmarshalFailed"))
        (event,) = api.written("/events")
        assert (event["type"], event["involvedObject"]["kind"]) == ("Warning", "ConfigMap")
        api.put("nodes", node_json(name="node-2"))
        await until(lambda: annotations(api, "node-2").get(RATIO_ANNOTATION) == '{"cpu":2.00}')
    assert not api.written("/node-1/status")


async def test_while_the_config_map_cannot_be_read_nodes_are_left_alone(api):
    api.put("nodes", node_json("16", DOUBLED))
    api.refusal = lambda kind, query: 403 if kind == "configmaps" else None
    async with amplifying(api) as controller:
        await until(lambda: controller.problems.messages() and controller.mirrors.nodes().is_synced)
        await asyncio.sleep(0.1)
    assert not api.writes


async def test_a_ratio_that_the_node_gave_itself_is_taken_away_even_if_the_first_write_fails(api):
    api.put("nodes", node_json(annotations={RATIO_ANNOTATION: '{"cpu":50}', NORMALIZATION_ANNOTATION: "5"}))
    api.write_refusal = lambda write: web.Response(status=500) if len(api.writes) == 1 else None
    async with amplifying(api):
        await until(lambda: annotations(api) == {NORMALIZATION_ANNOTATION: "1.00"})


async def test_ratios_that_another_writer_keeps_undoing_are_warned_of(api):
    configure(api, 2)
    async with amplifying(api):
        for _ in range(4):
            assert not events(api, "AmplificationConflict")
            api.put("nodes", node_json())
            await until(lambda: RATIO_ANNOTATION in annotations(api))
        await until(lambda: events(api, "AmplificationConflict"))


async def test_a_record_that_the_webhook_cannot_read_is_warned_of(api):
    api.put("nodes", node_json("8", DOUBLED | {RAW_ALLOCATABLE_ANNOTATION: "{"}))
    configure(api, 2)
    async with amplifying(api) as controller:
        await until(lambda: events(api, "RawAllocatableUnreadable"))
        assert (nodes_that_are(controller, "failed"), api.written("/status")) == (1, [])


async def test_a_node_that_fell_back_to_raw_is_nudged_until_the_webhook_is_back(api):
    api.put("nodes", node_json("8", DOUBLED))
    configure(api, 2)
    async with amplifying(api) as controller:
        await until(lambda: events(api, "AmplificationNotApplied"))
        stored = api.find("nodes", "node-1")
        api.put("nodes", controller.admit("amplification", "Node", merged(stored, api.written("/status")[0]), stored))
        await until(lambda: nodes_that_are(controller, "amplified") == 1)
    assert api.find("nodes", "node-1")["status"]["allocatable"]["cpu"] == "16"


@pytest.mark.parametrize("mode", ["active", "dry-run"])
async def test_a_ratio_that_falls_under_the_requests_is_warned_of_and_a_dry_run_only_logs(api, mode, caplog):
    caplog.set_level(logging.INFO, "collector")
    api.put("nodes", node_json("16", DOUBLED))
    api.put("pods", api_pod("web", resources={"requests": {"cpu": "13"}}))
    configure(api, 1.5)
    async with amplifying(api, mode):
        await until(lambda: "12000m of cpu is under the 13000m that its pods request" in caplog.text)
        await (until(lambda: events(api, "AllocatableUnderRequests")) if mode == "active" else asyncio.sleep(0.1))
    if mode == "dry-run":
        assert (caplog.text.count(f'Dry run: Setting {RATIO_ANNOTATION} to {{"cpu":1.50}}'), api.writes) == (1, [])


@pytest.mark.parametrize("status", [None, {"allocatable": {"cpu": "many"}}, {"allocatable": []}, "text"])
async def test_the_webhook_passes_a_creation_and_nonsense_unchanged(api, status):
    async with amplifying(api) as controller:
        new = node_json("8", DOUBLED)
        assert controller.admit("amplification", "Node", new) == new
        assert controller.admit("amplification", "Node", new | {"status": status}, new) == new | {"status": status}
