from fractions import Fraction

import pytest

from collector.config import ControllerSettings, load
from collector.errors import UserError
from collector.policy.sharing import DEFAULTS, Group, SharingSettings

GROUP = "mode: active, namespace: batch, labels: {app.kubernetes.io/name: probe}"


@pytest.fixture
def read(tmp_path):
    def read(keys):
        (file := tmp_path / "settings.yaml").write_text(f"sharing: {{{keys}}}")
        return load(ControllerSettings, {}, {}, file).sharing

    return read


def test_the_defaults_are_the_policys(read):
    assert (read(GROUP).group, read(GROUP).for_policy) == (
        Group("batch", {"app.kubernetes.io/name": "probe"}),
        DEFAULTS,
    )
    assert read("namespace: batch, labels: a=b").group is None


@pytest.mark.parametrize(
    "keys",
    [
        "resource.limit: 0.3, resource.limit.annotation: s, resource.buffer.init: 3, resource.buffer.factor: 1.5",
        "resource_limit: .3, resource_limit_annotation: s, resource_buffer_init: 3, resource_buffer_factor: '1.5'",
        "resource: {limit: 0.3, limit.annotation: s, buffer: {init: 3, factor: 1.5}}",
        "resource.limit: 0.3, resource: {limit: {annotation: s}}, resource.buffer: {init: 3, factor: 1.5}",
    ],
)
def test_bitflows_keys_may_be_dotted_or_nested(read, keys):
    assert read(keys).for_policy == SharingSettings(Fraction(3, 10), "s", 3, Fraction(3, 2))


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("mode: dry-run, namespace: batch", "at least one label"),
        ("mode: active, labels: a=b", "sharing.namespace"),
        ("labels: {a: 'b!'}", "not the value of a label"),
        ("labels: {'!a': b}", "not the key of a label"),
        ("resource.buffer.init: 0", "sharing.resource.buffer.init .* from 1 to"),
        ("resource.limit: 10%", "no unit or % sign"),
        ("resource: {limt: 0.2}", "sharing.resource.limt.*resource_limit"),
        ("resource.limit: 0.2, resource: {limit: 0.3}", "second time"),
    ],
)
def test_a_bad_setting_is_refused_with_its_cure(read, keys, said):
    with pytest.raises(UserError, match=said):
        read(keys)
