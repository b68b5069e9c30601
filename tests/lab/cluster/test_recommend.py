"""`cgpulse recommend` with a real API server: what it looks up, and what its patches do."""

import json
import re

import pytest

from tests.support.cluster import container, kubectl, temporary_namespace
from tests.support.desk import cgpulse
from tests.support.recommend import MIB, Run, write_csv

ADVISED = {"cpu": "588m", "memory": "1182Mi"}  # By Percentile, for steady use of 500m and 1Gi.
LARGE = {"cpu": "2", "memory": "4Gi"}


def workload(kind, name, *containers, sidecars=(), **spec):
    pod = {"containers": containers, "initContainers": sidecars, "nodeSelector": {"no": "such-node"}}
    template = {"metadata": {"labels": {"app": name}}, "spec": pod}
    if kind == "CronJob":
        pod["restartPolicy"] = "Never"
        spec |= {"schedule": "0 0 * * *", "suspend": True, "jobTemplate": {"spec": {"template": template}}}
    else:
        spec |= {"selector": {"matchLabels": {"app": name}}, "template": template}
    version = "batch/v1" if kind == "CronJob" else "apps/v1"
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec}


def sized(name="app", **resources):
    return container(name, resources=resources)


@pytest.fixture(scope="module")
def shop():
    sidecars = [sized(name, limits={"cpu": "200m", "memory": "2Gi"}) | {"restartPolicy": "Always"} for name in "yb"]
    with temporary_namespace() as namespace:
        namespace.apply(
            workload(
                "Deployment",
                "web",
                sized(requests=LARGE),
                sized("1e3"),
                sidecars=[container("init"), *sidecars],
                replicas=3,
            ),
            workload("StatefulSet", "db", sized(requests=LARGE, limits=LARGE)),
            workload("DaemonSet", "logs", sized(requests={"cpu": "100m"})),
            workload("CronJob", "report", sized(requests=LARGE)),
            workload("Deployment", "scaled", sized(requests=LARGE)),
            workload("Deployment", "batch", sized(limits={"mixer.io/ext-cpu": "500"}), replicas=0),
        )
        namespace.kubectl("autoscale", "deployment", "scaled", "--cpu-percent=70", "--max=1")
        yield namespace


@pytest.fixture
def recommend(shop, tmp_path):
    def recommend(*arguments, cores=0.5, memory=1024 * MIB, **expected):
        web = (f"web-7d9f8c6b54-x2k7p/{name}" for name in ("b", "y", "1e3", "app", "injected"))
        names = (
            *web,
            "db-0/app",
            "logs-x2k7p/app",
            "CronJob/report/app",
            "Deployment/scaled/app",
            "Deployment/batch/app",
        )
        file = write_csv(tmp_path / "usage.csv", *(Run(f"{shop.name}/{name}", cores, memory) for name in names))
        return cgpulse("recommend", file, "--estimator=Percentile", *arguments, **expected)

    return recommend


def apply(patches):
    """By the command that they begin with."""
    return kubectl(*re.search(r"kubectl (.*) FILE", patches)[1].split(), "-", stdin=patches)


def resources(shop, name):
    spec = shop.get(name)["spec"]
    pod = spec.get("jobTemplate", {"spec": spec})["spec"]["template"]["spec"]
    containers = [*pod.get("initContainers", ()), *pod["containers"]]
    assert all(each["image"] and each["command"] for each in containers)
    return {each["name"]: each["resources"] for each in containers}


def test_the_cluster_gives_requests_and_replicas_that_the_file_lacks(recommend):
    rows = {(row["workload"], row["container"]): row for row in json.loads(recommend("-ojson").stdout)}

    def figures(*key):
        return [rows[key][name] for name in ("replicas", "current_cpu_cores", "saving_cpu_cores", "status")]

    assert figures("web", "app") == [3, 2, 4.236, "ok"]
    assert figures("web", "y") == [3, 0.2, -1.164, "ok"]  # Its request is its limit.
    assert figures("web", "1e3") == [3, None, -1.764, "ok"]  # It is known to have none.
    assert figures("web", "injected") == [3, None, None, "ok"]
    assert figures("scaled", "app") == [1, 2, None, "ok"]
    assert not any(row["workload_is_guessed"] for row in rows.values())
    assert {row["current_cpu_cores"] for row in json.loads(recommend("-ojson", "--no-cluster").stdout)} == {None}
    assert "--no-cluster" in recommend("--context=no-such-context", code=1).stderr


def test_kubectl_applies_the_patches_and_no_request_ends_above_its_limit(shop, recommend):
    rule = {"type": "Container", "default": {"memory": "1Gi"}}
    shop.apply({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "default"}, "spec": {"limits": [rule]}})
    done = recommend("-opatches")
    assert "web/injected: not in the workload's template" in done.stderr
    assert "the pod is Guaranteed, and the limit cannot go down" in done.stderr
    apply(done.stdout)

    plain = {"requests": ADVISED, "limits": {"memory": "1229Mi"}}  # Or the namespace's default would be too low.
    sidecar = {"requests": ADVISED, "limits": {"cpu": "588m", "memory": "2Gi"}}
    web = [("init", {}), ("y", sidecar), ("b", sidecar), ("app", plain), ("1e3", plain)]
    assert list(resources(shop, "deployment/web").items()) == web
    assert resources(shop, "statefulset/db") == {"app": {"requests": LARGE, "limits": LARGE}}
    assert resources(shop, "daemonset/logs") == resources(shop, "cronjob/report") == {"app": plain}
    assert resources(shop, "deployment/scaled")["app"]["requests"] == {"cpu": "2", "memory": "1182Mi"}
    assert resources(shop, "deployment/batch") == {"app": {"limits": {"mixer.io/ext-cpu": "500"}}}
    assert recommend("-opatches").stdout == "# Nothing to change.\n"

    # A later patch of one figure leaves the earlier ones and the order alone.
    apply(recommend("-opatches", "-wweb", "-cb", cores=0.2).stdout)
    web[2] = ("b", sidecar | {"requests": ADVISED | {"cpu": "249m"}})
    assert list(resources(shop, "deployment/web").items()) == web
