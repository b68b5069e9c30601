"""The webhooks' credentials: shared by the replicas, known to the API server, and renewed with an overlap."""

import asyncio
import base64
import contextlib
import time

import pytest
from aiohttp import web

from collector.controller.credentials import Credentials, issue, to_serve
from collector.controller.registrar import Registrar
from tests.support.agent import until
from tests.support.fake_cluster import controlling
from tests.support.labeller import FEATURES, GROUP
from tests.support.webhook import CONFIGURATION, configuration

DAY = 86400
HOST = "cgpulse-controller.cgpulse.svc"


@contextlib.asynccontextmanager
async def replicas(api, count=1):
    async with controlling(api, features=FEATURES, sharing_mode="dry-run", leads=False, **GROUP) as controller:
        registrars = [Registrar(controller.frames["sharing"].settings, controller, ["sharing"]) for _ in range(count)]
        tasks = [asyncio.create_task(each.run()) for each in registrars]
        yield controller, *registrars
        for task in tasks:
            task.cancel()


@pytest.fixture(autouse=True)
def installed(api):
    api.put("mutatingwebhookconfigurations", configuration())
    store(api)


def store(api, *pems):
    data = {f"{number}.pem": base64.b64encode(pem).decode() for number, pem in enumerate(pems)}
    api.put("secrets", {"metadata": {"name": "cgpulse-controller", "namespace": "cgpulse"}, "data": data})


def aged(days, host=HOST):
    return issue(host, time.time() - days * DAY, 90 * DAY)


def is_registered(api, registrar):
    """The API server trusts all that the replica knows, and the replica accepts its calls."""
    client = api.find("mutatingwebhookconfigurations", CONFIGURATION)["webhooks"][0]["clientConfig"]
    trusted = base64.b64decode(client.get("caBundle", ""))
    token = client["service"].get("path", "/").split("/")[1]
    return trusted == b"".join(each.authority for each in registrar.known) and registrar.accepts(token)


async def test_replicas_that_start_together_agree_on_one_certificate_and_then_rest(api, caplog):
    async with replicas(api, 4) as (controller, *registrars):
        await until(lambda: all(is_registered(api, each) for each in registrars))
        assert len(api.find("secrets", "cgpulse-controller")["data"]) == 1
        await asyncio.sleep(0.5)
        version = api.version
        await asyncio.sleep(0.5)
        assert (api.version, controller.problems.messages()) == (version, [])
    assert "WARNING" not in caplog.text


async def test_what_is_wiped_is_made_again(api):
    async with replicas(api) as (_, registrar):
        await until(lambda: is_registered(api, registrar))
        api.put("mutatingwebhookconfigurations", configuration())
        await until(lambda: is_registered(api, registrar))
        [old] = registrar.known
        store(api)
        await until(lambda: not registrar.accepts(old.token) and is_registered(api, registrar))


async def test_halfway_a_successor_is_trusted_while_the_old_one_serves(api):
    store(api, pem := aged(46))
    old = Credentials.from_pem(pem, HOST)
    async with replicas(api) as (_, registrar):
        await until(lambda: len(registrar.known) == 2 and is_registered(api, registrar))
        assert registrar.context() is registrar.known[0].context
        assert old.token in str(api.find("mutatingwebhookconfigurations", CONFIGURATION))


async def test_what_is_expired_foreign_or_damaged_is_replaced(api):
    store(api, aged(91), aged(1, "another.cgpulse.svc"), aged(1)[:-200], b"\xff")
    async with replicas(api) as (_, registrar):
        await until(lambda: is_registered(api, registrar))
    assert len(api.find("secrets", "cgpulse-controller")["data"]) == len(registrar.known) == 1


async def test_a_deleted_secret_is_named_with_its_cure_and_the_webhooks_go_on(api):
    async with replicas(api) as (controller, registrar):
        await until(lambda: is_registered(api, registrar))
        api.write_refusal = lambda write: web.Response(status=403)
        api.delete("secrets", "uid-cgpulse-controller")
        await until(lambda: "helm upgrade" in str(controller.problems.messages()))
        assert registrar.stored_in is None
        assert is_registered(api, registrar)


@pytest.mark.parametrize(
    ("ages", "served"),
    [((0,), 0), ((46, 1), 46), ((68, 23), 23), ((82, 2), 2), ((89,), 89), ((-1,), -1)],
)
def test_a_successor_serves_once_it_is_well_known_or_the_old_one_is_about_to_end(ages, served):
    known = [Credentials.from_pem(aged(days), HOST) for days in ages]
    assert to_serve(known, time.time()) is known[ages.index(served)]
