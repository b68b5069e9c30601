"""Normalization across restarts, crashes and each pair of modes."""

import pytest

from collector.policy.nodes import Node
from collector.policy.normalization import CpuInfo
from tests.support.agent import eventually
from tests.support.colocated import quota_of
from tests.support.objects import container
from tests.support.one_core import BATCH, QUOTA, limited, normalize, one_core_node, reasons

ACTIVE = "--amplification-mode=active"


@pytest.fixture
def node(tmp_path):
    with one_core_node(tmp_path) as made:
        normalize(made, "2.00")
        yield made


def cpu_info(node):
    return CpuInfo.of(Node.from_api(node.api.objects["nodes"]["uid-node"]))


def crash_once_normalized(node, cgroup, quota):
    with node.run_agent("disabled", ACTIVE) as agent:
        eventually(lambda: quota_of(cgroup) == quota)
        agent.process.kill()


def test_a_restart_rewrites_nothing_and_switching_off_after_a_crash_goes_by_the_newest_spec(node):
    web, resized = limited(node, "web", 2), limited(node, "resized", 2)
    with node.run_agent("disabled", ACTIVE):
        eventually(lambda: (quota_of(web), quota_of(resized)) == (100_000, 100_000))
        assert eventually(lambda: cpu_info(node)).cpu_model
    with node.run_agent("disabled", ACTIVE) as agent:
        late = limited(node, "late", 1)
        eventually(lambda: quota_of(late) == 50_000)
        eventually(lambda: len(reasons(agent, "limit")) == 3)
        assert len(reasons(agent, "cpu_info")) == 1
        agent.process.kill()
    resized.limit_cpu(0.5)
    node.change_pod("resized", container(limits={"cpu": "500m"}))
    with node.run_agent("disabled"):
        eventually(lambda: not (node.state_dir / "borrowers.json").exists())
    assert [quota_of(each) for each in (web, resized, late)] == [200_000, 50_000, 100_000]


def test_a_ratio_that_went_while_no_agent_ran_is_undone(node):
    web = limited(node, "web", 2)
    crash_once_normalized(node, web, 100_000)
    normalize(node, None)
    with node.run_agent("disabled", ACTIVE):
        eventually(lambda: quota_of(web) == 200_000)


def test_a_dry_run_of_amplification_gives_quotas_back_beside_active_colocation_even_with_the_api_down(node):
    web = limited(node, "web", 2)
    crash_once_normalized(node, web, 100_000)
    capped = limited(node, "capped", 0.4, lent_cpu=300)
    normalize(node, "4.00")
    with node.api_down(), node.run_agent("active", "--amplification-mode=dry-run") as agent:
        eventually(lambda: quota_of(web) == 200_000)
        node.api.refusal = lambda kind, query: None
        said = "Dry run: Container main: setting its CPU quota to 500m (its limit, normalized)"
        eventually(lambda: said in reasons(agent, "limit"), timeout=90)
        eventually(lambda: any(each.startswith("Dry run: Publishing") for each in reasons(agent, "cpu_info")))
        eventually(lambda: quota_of(capped) > 10_000 and quota_of(capped) < 40_000)
    assert (quota_of(web), quota_of(capped), cpu_info(node)) == (200_000, 30_000, None)


def test_a_dry_run_of_colocation_writes_nothing_beside_active_amplification(node):
    web, (batch,) = limited(node, "web", 2), node.add_pod("job", BATCH)
    with node.run_agent("dry-run", ACTIVE) as agent:
        eventually(lambda: quota_of(web) == 100_000)
        eventually(lambda: any(f"({QUOTA // 100}m lent" in each for each in reasons(agent, "limit")))
    assert quota_of(batch) is None


def test_nothing_is_normalized_that_could_not_be_undone(node):
    web = limited(node, "web", 2)
    (node.state_dir / "borrowers.draft").mkdir(parents=True)
    with node.run_agent("disabled", ACTIVE) as agent:
        eventually(lambda: "No further quota is normalized" in agent.log)
        eventually(lambda: agent.scrape().value("cgpulse_cpu_normalization_ratio") == 2)
        assert quota_of(web) == 200_000
        (node.state_dir / "borrowers.draft").rmdir()
        limited(node, "next", 1)
        eventually(lambda: quota_of(web) == 100_000)
