import pytest

from collector.policy.resources import Stated
from collector.policy.rightsizing.spec import ContainerPolicy, Evpa, InvalidSpec, ScalePolicy
from tests.support.sizing import GI, evpa_json


def with_spec(**fields):
    evpa = evpa_json()
    return evpa | {"spec": evpa["spec"] | fields}


def with_policies(*policies):
    return with_spec(resourcePolicy={"containerPolicies": list(policies)})


def test_by_default_nothing_is_applied_and_both_resources_are_sized():
    evpa = Evpa.from_api(evpa_json())
    up, down = ScalePolicy(True, 150, Stated(95, 95)), ScalePolicy(True, 43200, Stated(80, 80))
    assert (evpa.namespace, evpa.target.name, evpa.update_mode) == ("shop", "web", "Off")
    assert evpa.policy_for("app") == ContainerPolicy(
        Stated(), Stated(), ("cpu", "memory"), "RequestsAndLimits", up, down
    )


@pytest.mark.parametrize(
    ("listed", "used"),
    [([], ["OOM", "Calibrated"]), (["OOM"], ["OOM", "Calibrated"]), (["Percentile"], ["Percentile", "OOM"])],
)
def test_oom_is_always_there_and_calibrated_when_nothing_else_is(listed, used):
    evpa = Evpa.from_api(evpa_json(*({"type": name} for name in listed)))
    assert [(estimator.type, estimator.priority) for estimator in evpa.estimators] == [(name, 0) for name in used]


def test_a_name_beats_the_wildcard_and_a_container_that_matches_neither_is_left_alone():
    named = {"containerName": "app", "minAllowed": {"cpu": 0.5}, "maxAllowed": {"cpu": 2, "memory": "1Gi"}}
    evpa = Evpa.from_api(with_policies(named, {"containerName": "*"}))
    assert evpa.policy_for("app") == ContainerPolicy(Stated(cpu=500), Stated(2000, GI))
    assert evpa.policy_for("other") == ContainerPolicy()
    assert Evpa.from_api(with_policies(named)).policy_for("other") is None


def test_a_scale_policy_without_a_window_waits_an_hour_and_keeps_the_other_thresholds():
    given = {"mode": "Off", "metricThresholds": {"cpu": {"utilization": 35}}}
    policy = Evpa.from_api(evpa_json(scaleDownPolicy=given)).policy_for("app")
    assert policy.scale_down == ScalePolicy(False, 3600, Stated(35, 80))


@pytest.mark.parametrize(
    ("evpa", "message"),
    [
        ({}, "missing required field `spec`"),
        (with_spec(targetRef={"kind": "Deployment"}), "`name` at `spec.targetRef`"),
        (with_spec(updatePolicy={"updateMode": "Always"}), "'Always' at `spec.updatePolicy.updateMode`"),
        (with_policies(), "length >= 1 at `spec.resourcePolicy.containerPolicies`"),
        (with_policies({"containerName": "a"}, {"containerName": "a"}), "2 container policies are named 'a'"),
        (evpa_json({"priority": 1}), "`type` at `spec.resourceEstimators[0]`"),
        (evpa_json(*[{"type": "OOM"}] * 17), "length <= 16"),
        (evpa_json(minAllowed={"cpu": "lots"}), "minAllowed: 'lots' is not a quantity"),
        (evpa_json(minAllowed={"cpu": "2"}, maxAllowed={"cpu": "1"}), "minAllowed.cpu is above maxAllowed.cpu"),
        (evpa_json(maxAllowed={"memory": "0"}), "maxAllowed.memory is not above zero"),
        (evpa_json(controlledResources=["gpu"]), "'gpu'"),
        (evpa_json(scaleUpPolicy={"stabilizationWindowSeconds": -1}), "scaleUpPolicy.stabilizationWindowSeconds"),
    ],
)
def test_a_bad_spec_is_refused_with_the_field_at_fault(evpa, message):
    with pytest.raises(InvalidSpec) as refusal:
        Evpa.from_api(evpa)
    assert message in str(refusal.value)
