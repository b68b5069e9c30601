"""External estimators over gRPC, with the example plug-in."""

import asyncio
import sys

import pytest

from collector.controller.rightsizing import plugins
from collector.errors import UserError
from tests.support.agent import until
from tests.support.autoscalers import AUTOSCALERS, autoscaler, proportional
from tests.support.helm import PROJECT


def per_tenant(**config):
    return {"type": "PerTenant", "priority": 1, "config": config}


@pytest.fixture
async def example():
    argv = [sys.executable, PROJECT / "deploy/examples/estimator_plugin.py", "127.0.0.1:0"]
    process = await asyncio.create_subprocess_exec(*argv, stdout=asyncio.subprocess.PIPE)
    process.address = f"127.0.0.1:{int((await process.stdout.readline()).split()[-1])}"
    yield process
    process.kill()
    await process.wait()


async def test_the_example_answers_fails_and_is_told_of_a_deletion(shop, example):
    shop.deploy(days=0)
    shop.autoscale(autoscaler("web", "Auto", proportional(), per_tenant(tenants="8")))
    async with shop.running(rightsizing_plugins=f"PerTenant={example.address}"):
        await until(lambda: shop.subjects("resize") and shop.targets())
        assert shop.size()[:2] == (400, 512)
        assert "PerTenant" in [
            each["type"] for each in shop.api.find(AUTOSCALERS, "web")["status"]["currentEstimators"]
        ]

        shop.autoscale(autoscaler("web", "Off", proportional(), per_tenant(tenants="many")))
        await until(lambda: shop.targets()["app"]["cpu"] == "1" and shop.events("FailedEstimation"))
        assert "Set config.tenants" in shop.events("FailedEstimation")[0]

        shop.api.delete(AUTOSCALERS, f"{AUTOSCALERS}-web")
        assert await asyncio.wait_for(example.stdout.readline(), 30) == b"Forgot web\n"


async def test_a_hanging_plugin_keeps_only_its_own_objects_waiting_and_only_until_the_deadline(shop, monkeypatch):
    monkeypatch.setattr(plugins, "DEADLINE_SECONDS", 3)
    for app in ("web", "api"):
        shop.deploy(app=app, days=0)
    shop.autoscale(autoscaler("web", "Off", proportional(), per_tenant()))
    shop.autoscale(autoscaler("api", "Off", proportional()))
    async with shop.running(rightsizing_plugins=f"PerTenant=127.0.0.1:{shop.fleet.silent_port}"):
        await until(lambda: shop.targets("api"))
        await until(lambda: shop.targets() and shop.events("FailedEstimation"))
    assert shop.subjects("status")[0] == "api"
    assert "did not answer within 3 s" in shop.events("FailedEstimation")[0]


async def test_a_plugin_cannot_take_a_built_in_name(shop):
    with pytest.RaisesGroup(pytest.RaisesExc(UserError, match="built in")):
        async with shop.running(rightsizing_plugins="OOM=127.0.0.1:1"):
            pass
