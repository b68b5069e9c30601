import json
from fractions import Fraction

import pytest

from collector.errors import UserError
from collector.policy.amplification import ResourceAmplification, overcommitted, plan_node
from collector.policy.amplified_status import AMPLIFIED_ANNOTATION, RATIO_ANNOTATION, amplify_status
from collector.policy.labels import read_label_selector, selects
from collector.policy.node_configs import AMPLIFICATION_KEY, NORMALIZATION_KEY
from collector.policy.nodes import NORMALIZATION_ANNOTATION, RAW_ALLOCATABLE_ANNOTATION, Node
from collector.policy.normalization import CPU_INFO_ANNOTATION, ENABLED_LABEL, BadRatio, CpuInfo
from collector.policy.resources import Stated
from tests.support.objects import GI, container, pod

BATCH = {"name": "batch", "nodeSelector": {"matchLabels": {"pool": "batch"}}, "resourceAmplificationRatio": {"cpu": 2}}
AMPLIFICATION = {"enable": True, "resourceAmplificationRatio": {"cpu": 1.5, "memory": 1.2}, "nodeConfigs": [BATCH]}
MODEL = {
    "baseRatio": 1.5,
    "hyperThreadEnabledRatio": 1.2,
    "turboEnabledRatio": 1.6,
    "hyperThreadTurboEnabledRatio": 1.3,
}
NORMALIZATION = {"enable": True, "defaultRatio": 1.0, "nodeConfigs": [], "ratioModel": {"X": MODEL}}
A1 = '{"cpu":1.50,"memory":1.20}'


def plugin(amplification=AMPLIFICATION, normalization=NORMALIZATION):
    made = ResourceAmplification()
    made.setup({AMPLIFICATION_KEY: json.dumps(amplification), NORMALIZATION_KEY: json.dumps(normalization)})
    return made


def only(**ratios):
    return {"enable": True, "resourceAmplificationRatio": ratios}


def node(cpu=None, labels=None, annotations=None):
    info = {CPU_INFO_ANNOTATION: cpu.annotation} if cpu else {}
    return Node("node-1", labels=labels or {}, annotations=info | (annotations or {}))


def ratio_of(plugin, normalization=None, labels=None):
    before = node(labels=labels, annotations={NORMALIZATION_ANNOTATION: normalization} if normalization else {})
    return plugin.prepare(before, plugin.calculate(before)).annotations.get(RATIO_ANNOTATION)


@pytest.mark.parametrize(
    ("settings", "normalization", "expected"),
    [
        pytest.param(AMPLIFICATION, None, A1, id="A1"),
        pytest.param(AMPLIFICATION | {"enable": False}, "1.20", '{"cpu":1.20}', id="A3"),
        pytest.param(AMPLIFICATION | {"enable": False}, "1.00", None, id="A3-none"),
        pytest.param(only(cpu=1.5), "1.15", '{"cpu":1.73}', id="A4"),
        pytest.param(only(cpu=0.8), "1.5", '{"cpu":1.20}', id="A5"),
        pytest.param(only(memory=1.005, cpu=1), None, '{"cpu":1.00,"memory":1.01}', id="sorted-and-half-up"),
    ],
)
def test_the_ratio_annotation(settings, normalization, expected):
    assert ratio_of(plugin(settings), normalization) == expected


def test_a2_an_entry_inherits_and_normalization_multiplies_in_one_patch():
    plan = plan_node(plugin(), node(CpuInfo("X", hyper_thread_enabled=True), {"pool": "batch"}))
    assert plan.changes == {NORMALIZATION_ANNOTATION: "1.20", RATIO_ANNOTATION: '{"cpu":2.40,"memory":1.20}'}
    assert plan_node(plugin(), plan.node).changes == {}


@pytest.mark.parametrize(
    ("settings", "normalization"),
    [pytest.param(only(cpu=0.8), "1.0", id="A5"), (only(memory=150), "1"), (only(cpu=-2), "1")]
    + [(AMPLIFICATION, text) for text in ("0", "-1", "fast", "NaN", "5.01", " ")],
)
def test_a_ratio_out_of_range_is_an_error(settings, normalization):
    with pytest.raises(BadRatio):
        ratio_of(plugin(settings), normalization)


def test_quotas_are_not_normalized_on_a_node_that_cannot_be_amplified():
    plan = plan_node(plugin(only(memory=0.5)), node(CpuInfo("X")))
    assert (plan.changes, [each.reason for each in plan.warnings]) == ({}, ["ResourceAmplificationFailed"])


@pytest.mark.parametrize(
    ("cpu", "label", "settings", "expected"),
    [
        (CpuInfo("X"), None, {}, "1.50"),
        (CpuInfo("X", turbo_enabled=True), None, {}, "1.60"),
        (CpuInfo("X", True, True), None, {}, "1.30"),
        (CpuInfo("Y"), None, {"defaultRatio": 1.1}, "1.10"),
        (CpuInfo("X", True), None, {"defaultRatio": 1.1, "ratioModel": {"X": {"baseRatio": 2}}}, "1.10"),
        (CpuInfo("X"), "false", {}, "1.00"),
        (CpuInfo("X"), "true", {"enable": False}, "1.50"),
        (None, None, {"enable": False}, "1.00"),
        (
            CpuInfo("X"),
            None,
            {"nodeConfigs": [{"nodeSelector": {}, "ratioModel": {"X": {"turboEnabledRatio": 2}}}]},
            "1.50",
        ),
        (None, None, {}, None),
        (CpuInfo("Y"), None, {"defaultRatio": None}, None),
        (CpuInfo("Y"), None, {"defaultRatio": 0.99}, None),
        (CpuInfo("Y"), None, {"defaultRatio": 5.01}, None),
    ],
)
def test_the_normalization_ratio_or_an_error_that_leaves_it_alone(cpu, label, settings, expected):
    before = node(cpu, {ENABLED_LABEL: label} if label else {}, {NORMALIZATION_ANNOTATION: "3.00"})
    plan = plan_node(plugin({}, NORMALIZATION | settings), before)
    assert plan.node.annotations[NORMALIZATION_ANNOTATION] == (expected or "3.00")
    assert [each.reason for each in plan.warnings] == ([] if expected else ["CPUNormalizationFailed"])


def test_the_first_matching_entry_wins_and_one_without_a_valid_selector_matches_nothing():
    wrong = {"matchExpressions": [{"key": "pool", "operator": "Is", "values": ["batch"]}]}
    entries = [only(cpu=3), only(cpu=4) | {"nodeSelector": wrong}, BATCH, only(cpu=5) | {"nodeSelector": {}}]
    made = plugin(only(cpu=1.5) | {"nodeConfigs": entries})
    assert (ratio_of(made, labels={"pool": "batch"}), ratio_of(made)) == ('{"cpu":2.00}', '{"cpu":5.00}')
    (warning,) = made.config.warnings
    assert "nodeConfigs[1] (no name) is skipped" in warning.message


@pytest.mark.parametrize(
    ("operator", "values", "matched"),
    [("In", ["a"], "a"), ("NotIn", ["a"], "b-"), ("Exists", None, "ab"), ("DoesNotExist", [], "-")],
)
def test_each_operator_of_a_selector(operator, values, matched):
    selector = read_label_selector({"matchExpressions": [{"key": "k", "operator": operator, "values": values}]})
    assert "".join(each for each in "ab-" if selects(selector, {} if each == "-" else {"k": each})) == matched


@pytest.mark.parametrize(
    "selector",
    [{"pool": "batch"}, {"matchLabels": {"a": 1}}, {"matchLabels": ["a"]}, {"matchLabels": {"a b": "c"}}, "a=b"]
    + [
        {"matchExpressions": [each]}
        for each in (None, {"key": "a", "operator": "In"}, {"key": "a", "operator": "Exists", "values": ["b"]})
    ],
)
def test_a_selector_that_kubernetes_would_refuse_is_refused(selector):
    with pytest.raises(UserError):
        read_label_selector(selector)


@pytest.mark.parametrize(
    "text",
    ["{", "[]", "null", "enable: true", '{"enable":"true"}', '{"nodeConfigs":[1]}', '{"nodeConfigs":[{"enable":1}]}']
    + [
        pytest.param('{"a":' + "[" * 100_000, id="deep"),
        pytest.param(json.dumps({"nodeConfigs": [{}] * 1001}), id="long"),
    ]
    + [
        f'{{"resourceAmplificationRatio":{{"cpu":{value}}},"defaultRatio":{value}}}'
        for value in ('"2"', "true", "1e999999999", "1e-999999999", "1e9999999999999999999999", "NaN")
    ],
)
def test_bad_json_keeps_the_last_good_settings_and_without_any_leaves_nodes_alone(text):
    made, fresh, data = plugin(), ResourceAmplification(), {AMPLIFICATION_KEY: text, NORMALIZATION_KEY: text}
    reasons = ["ResourceAmplificationCfgUnmarshalFailed", "CPUNormalizationCfgUnmarshalFailed"]
    assert [each.reason for each in made.setup(data)] == [each.reason for each in fresh.setup(data)] == reasons
    assert made.config == plugin().config
    assert not plan_node(fresh, node(annotations={RATIO_ANNOTATION: A1})).changes


@pytest.mark.parametrize("name", ["CPU", "mem", "cpu ", ""])
@pytest.mark.parametrize("is_in_an_entry", [False, True])
def test_a_misspelt_resource_is_named_and_the_last_good_settings_stay(name, is_in_an_entry):
    made, wrong = plugin(), only(**{name: 2})
    settings = {"nodeConfigs": [wrong | {"nodeSelector": {}}]} if is_in_an_entry else wrong
    (warning,) = made.setup({AMPLIFICATION_KEY: json.dumps(settings)})
    assert f"{name!r} cannot be amplified, only cpu and memory" in warning.message
    assert ratio_of(made) == A1


def test_the_ratio_of_an_extended_resource_is_passed_on():
    assert ratio_of(plugin(only(**{"example.com/gpu": 2}))) == '{"example.com/gpu":2.00}'


@pytest.mark.parametrize("data", [None, {}, {AMPLIFICATION_KEY: "\n"}])
def test_without_the_config_map_or_its_key_the_ratio_goes(data):
    made = plugin()
    assert made.setup(data) == ()
    assert plan_node(made, node(annotations={RATIO_ANNOTATION: A1})).changes[RATIO_ANNOTATION] is None


def test_json_as_windows_saves_it_reads_the_same():
    made = ResourceAmplification()
    made.setup({AMPLIFICATION_KEY: "\ufeff" + json.dumps(AMPLIFICATION, indent=2).replace("\n", "\r\n")})
    assert ratio_of(made) == A1


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (None, "", (False, "ratio remains empty")),
        (None, A1, (True, "old ratio is empty")),
        (A1, None, (True, "new ratio is empty")),
        (A1, A1, (False, "ratio remains unchanged")),
        (A1, '{"cpu":1.5,"memory":1.2}', (True, "ratio changed")),
    ],
)
def test_need_sync_meta_compares_the_text(old, new, expected):
    nodes = (node(annotations={} if text is None else {RATIO_ANNOTATION: text}) for text in (old, new))
    assert plugin().need_sync_meta(*nodes) == expected


def test_reset_withdraws_nothing():
    assert (plugin().name, plugin().reset(node(annotations={RATIO_ANNOTATION: A1}))) == ("ResourceAmplification", {})


class Stored:
    """A Node in an API server that calls the webhook."""

    def __init__(self, ratio=A1, cpu="7900m", memory="1Gi"):
        figures = {"cpu": cpu, "memory": memory, "mixer.io/ext-cpu": "500"}
        self.json = {"metadata": {"annotations": {}}, "status": {"allocatable": figures, "capacity": figures}}
        self.update({RATIO_ANNOTATION: ratio})

    def update(self, annotations=None, *, is_down=False, **allocatable):
        merged = {key: text for key, text in (self.annotations | (annotations or {})).items() if text is not None}
        status = self.json["status"] | {"allocatable": self.json["status"]["allocatable"] | allocatable}
        incoming, stored = {"metadata": {"annotations": merged}, "status": status}, self.node
        self.mutation = amplify_status(Node.from_api(incoming), stored)
        self.json = incoming if is_down else self.mutation.applied_to(incoming)
        if not is_down:  # A second call on one request.
            assert not amplify_status(self.node, stored)
        return self.figures

    @property
    def node(self):
        return Node.from_api(self.json)

    @property
    def annotations(self):
        return self.json["metadata"]["annotations"]

    @property
    def figures(self):
        return self.json["status"]["allocatable"]["cpu"], self.json["status"]["allocatable"]["memory"]


def test_a6_only_cpu_and_memory_are_amplified_and_both_figures_are_recorded():
    stored = Stored()
    assert stored.json["status"] == {
        "allocatable": {"cpu": "11850m", "memory": "1288490188", "mixer.io/ext-cpu": "500"},
        "capacity": {"cpu": "7900m", "memory": "1Gi", "mixer.io/ext-cpu": "500"},
    }
    assert stored.annotations[RAW_ALLOCATABLE_ANNOTATION] == '{"cpu":"7900m","memory":"1Gi"}'
    assert stored.annotations[AMPLIFIED_ANNOTATION] == '{"cpu":"11850m","memory":"1288490188"}'
    assert stored.node.raw_allocatable == Stated(7900, GI)


def test_a7_its_own_output_and_the_kubelets_figures_give_the_same():
    stored = Stored()
    first = stored.json
    for allocatable in ({}, {"cpu": "7900m", "memory": "1Gi"}, {"cpu": "7.9", "memory": "1048576Ki"}):
        stored.update(**allocatable)
        assert stored.json == first
    stored.update(cpu="11.85")
    assert not stored.mutation


def test_a8_a_change_of_one_resource_does_not_amplify_the_other_twice():
    stored = Stored()
    assert stored.update(memory="2Gi") == ("11850m", "2576980377")
    assert stored.annotations[RAW_ALLOCATABLE_ANNOTATION] == '{"cpu":"7900m","memory":"2Gi"}'


def test_a9_a_new_ratio_applies_to_the_raw_figure():
    assert Stored().update({RATIO_ANNOTATION: '{"cpu":2.00,"memory":1.20}'}) == ("15800m", "1288490188")


def test_a10_without_the_ratio_the_raw_figures_return_and_the_records_go():
    stored = Stored()
    assert (stored.update({RATIO_ANNOTATION: None}), stored.annotations) == (("7900m", "1Gi"), {})


@pytest.mark.parametrize("also_lost", [{}, {AMPLIFIED_ANNOTATION: None}])
def test_a_node_that_has_lost_its_record_waits_for_the_kubelet_and_is_not_amplified_twice(also_lost):
    stored = Stored()
    first = stored.json
    assert stored.update({RAW_ALLOCATABLE_ANNOTATION: None} | also_lost) == ("11850m", "1288490188")
    assert RAW_ALLOCATABLE_ANNOTATION not in stored.annotations
    stored.update(cpu="7900m", memory="1Gi")
    assert stored.json == first


def test_a_node_that_koordinator_amplified_is_not_amplified_again():
    stored = Stored()
    assert stored.update({AMPLIFIED_ANNOTATION: None}) == ("11850m", "1288490188")


@pytest.mark.parametrize(
    "annotations",
    [{RATIO_ANNOTATION: text} for text in ("", "2", '{"cpu":"2"}', '{"cpu":1e999999999}', '{"cpu":101}')]
    + [{RAW_ALLOCATABLE_ANNOTATION: text} for text in ("", "[]", '{"cpu":"many"}', '{"cpu":"-1"}')],
)
def test_an_annotation_that_cannot_be_parsed_passes_unchanged(annotations):
    stored = Stored()
    stored.update(annotations, cpu="4")
    assert not stored.mutation


def test_a_creation_and_a_node_without_allocatable_pass_unchanged():
    assert not amplify_status(Node("a", annotations={RATIO_ANNOTATION: A1}, allocatable=Stated(1000, GI)), None)
    assert not amplify_status(node(annotations={RATIO_ANNOTATION: A1}), node())


def test_after_any_updates_and_outages_allocatable_is_the_kubelets_figure_times_the_ratio(rng):
    stored, raw, ratios = Stored(None, memory=str(GI)), {"cpu": 7900, "memory": GI}, {}
    stored.json["status"]["capacity"] = {"cpu": "1T", "memory": "1T"}  # No kubelet offers more than it has.
    for _ in range(60):
        is_down, annotations, sent = rng.random() < 0.25, {}, {}
        if rng.random() < 0.3:
            ratios = {name: Fraction(rng.randint(80, 400), 100) for name in raw if rng.random() < 0.7}
            text = json.dumps({name: float(ratio) for name, ratio in ratios.items()})
            annotations = {RATIO_ANNOTATION: text if ratios else None}
        for name in rng.sample(sorted(raw), rng.randint(0, 2)):
            raw[name] = rng.choice([raw[name], rng.randint(1, 10**12)])
            sent[name] = f"{raw[name]}{'m' if name == 'cpu' else ''}"
        stored.update(annotations, is_down=is_down, **sent)
        if not is_down:
            assert stored.node.raw_allocatable == Stated(**raw)
            assert stored.node.allocatable == Stated(**{n: int(raw[n] * max(1, ratios.get(n, 1))) for n in raw})
            assert not amplify_status(stored.node, stored.node)


@pytest.mark.parametrize(("ratio", "placed", "warns"), [(1.2, 9481, True), (1.2, 9480, False), (1.5, 20000, False)])
def test_a_change_that_takes_allocatable_under_the_requests_is_warned_of(ratio, placed, warns):
    plan = plan_node(plugin(only(cpu=ratio), {}), Stored().node)
    done = pod("done", container(requests={"cpu": "8"}), status={"phase": "Succeeded"})
    notice = overcommitted(plan.node, [pod("web", container(requests={"cpu": f"{placed}m"})), done])
    assert bool(notice) == warns
    assert not warns or "9480m of cpu is under the 9481m" in notice.message
