"""Amplification and normalization of the lab's node, by the chart's controller."""

import contextlib
import json

from collector.policy.node_configs import AMPLIFICATION_KEY, NORMALIZATION_KEY

NORMALIZATION = 1.25
MODEL_FIELDS = ("baseRatio", "hyperThreadEnabledRatio", "turboEnabledRatio", "hyperThreadTurboEnabledRatio")


@contextlib.contextmanager
def ratios(release, model):
    data = {
        AMPLIFICATION_KEY: {"enable": True, "resourceAmplificationRatio": {"cpu": 1.5, "memory": 1.2}},
        NORMALIZATION_KEY: {"enable": True, "ratioModel": {model: dict.fromkeys(MODEL_FIELDS, NORMALIZATION)}},
    }
    literals = (f"--from-literal={key}={json.dumps(value)}" for key, value in data.items())
    release.namespace.kubectl("create", "configmap", "cgpulse-amplification", *literals)
    try:
        yield
    finally:
        release.namespace.kubectl("delete", "configmap", "cgpulse-amplification")
