"""At most one replica may write at a time."""

import asyncio
import contextlib

import pytest
from aiohttp import web

from collector.actuator.api import ApiSender
from collector.controller.election import Election
from collector.kube.api import connect_plainly
from collector.loops.problems import Problems
from tests.support.agent import until

NEVER = 3600


class Candidate:
    def __init__(self, client, duration):
        self.problems = Problems()
        self.election = Election(ApiSender(client), "cgpulse", "lease", duration, self.problems)
        self.is_leading = False
        self.terms = 0
        self.task = asyncio.create_task(self.election.run(self._lead))

    async def _lead(self):
        self.is_leading, self.terms = True, self.terms + 1
        try:
            await asyncio.Event().wait()
        finally:
            self.is_leading = False

    async def stop(self):
        self.task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self.task


@pytest.fixture
async def stand(api):
    candidates = []

    def stand(duration=1):
        candidates.append(Candidate(client, duration))
        return candidates[-1]

    async with connect_plainly(api.kubeconfig) as client:
        yield stand
        for candidate in candidates:
            await candidate.stop()


def held_by_another(api, seconds, renewed="2001-01-01T00:00:00.000000Z"):
    spec = {"holderIdentity": "other", "leaseDurationSeconds": seconds, "renewTime": renewed, "leaseTransitions": 4}
    api.put("leases", {"metadata": {"name": "lease", "namespace": "cgpulse"}, "spec": spec})


async def tries(api, count):
    goal = len(api.requests) + count
    await until(lambda: len(api.requests) >= goal)


async def test_of_replicas_that_start_together_one_leads(api, stand):
    candidates = [stand(NEVER) for _ in range(5)]
    await until(lambda: len(api.requests) == 5 and any(each.is_leading for each in candidates))
    await asyncio.sleep(0.1)
    assert sum(each.is_leading for each in candidates) == 1


async def test_a_lease_runs_out_by_the_local_clock_whatever_time_it_states(api, stand):
    held_by_another(api, NEVER, renewed="2001-01-01T00:00:00.000000Z")
    candidate = stand()
    await tries(api, 3)
    assert not candidate.terms

    held_by_another(api, 1, renewed="2101-01-01T00:00:00.000000Z")
    await until(lambda: candidate.is_leading)
    assert api.find("leases", "lease")["spec"]["leaseTransitions"] == 5


async def test_a_deleted_lease_must_run_out_too(api, stand):
    held_by_another(api, NEVER)
    candidate = stand()
    await tries(api, 2)
    api.delete("leases", "uid-lease")
    await tries(api, 3)
    assert not candidate.terms


async def test_a_lease_that_went_with_its_owner_is_made_again_only_once_an_uninstall_would_be_over(api, stand):
    candidate = stand(2)
    await until(lambda: candidate.is_leading)
    api.delete("leases", "uid-lease")
    await until(lambda: not candidate.is_leading)
    assert not api.find("leases", "lease")
    await until(lambda: candidate.is_leading)


async def test_a_leader_that_cannot_renew_stops_before_another_starts(api, stand):
    first = stand()
    await until(lambda: first.is_leading)
    api.write_refusal = lambda write: web.Response(status=503) if first.election.identity in str(write) else None
    second = stand()
    await until(lambda: second.is_leading)
    assert (first.is_leading, first.election.time_to_write()) == (False, 0)

    api.write_refusal = lambda write: None
    await second.stop()
    await until(lambda: first.is_leading)


async def test_a_leader_that_finds_another_holder_stops_and_leaves_the_lease(api, stand):
    candidate = stand()
    await until(lambda: candidate.is_leading)
    held_by_another(api, NEVER)
    await until(lambda: not candidate.is_leading)
    await candidate.stop()
    assert api.find("leases", "lease")["spec"]["holderIdentity"] == "other"


async def test_a_leader_that_is_stopped_ends_its_loops_and_then_hands_over(api, stand):
    first, was_leading = stand(NEVER), []
    await until(lambda: first.is_leading)
    api.write_refusal = lambda write: was_leading.append(first.is_leading)
    await first.stop()
    assert was_leading == [False]
    second = stand()
    await until(lambda: second.is_leading)


async def test_a_missing_right_is_named(api, stand):
    api.refusal = lambda kind, query: 403
    candidate = stand()
    await until(lambda: "get, create and update" in str(candidate.problems.messages()))
    assert not candidate.terms
