"""A feature for testing the controller's frame. It labels the pods and nodes that ask for it, and no others."""

import asyncio
import os
import sys

from collector.actuator.cluster import Change
from collector.cli import main
from collector.controller import feature
from collector.controller.mirrors import synced
from collector.kube.ref import Ref

FEATURES = {"sharing": __name__}
GROUP = {"sharing_namespace": "unused", "sharing_labels": "a=b"}


def set_up(frame):
    pods = frame.mirrors.pods()

    async def sign_pods():
        while True:
            await synced(pods)
            for pod in list(pods.items.values()):
                if pod.labels.get("sign") == "me":
                    change = Change("sign", Ref.pod(pod), "It asked", event="Signed")
                    await frame.actuator.patch(change, {"metadata": {"labels": {"sign": str(os.getpid())}}})
            await asyncio.sleep(0.05)

    def stamp(admission):
        labels = admission.object["metadata"].get("labels", {})
        if labels.get("stamp") == "fail":
            raise KeyError("as asked")
        if labels.get("stamp") != "me":
            return None
        labels["stamp"] = "done"
        return admission.object

    frame.while_leading(sign_pods)
    frame.on_admission("Pod", stamp, needs=[pods])
    frame.on_admission("Node", stamp)


if __name__ == "__main__":
    feature.FEATURES["sharing"] = __name__
    main(["controller", "--sharing-mode=active", "--sharing-namespace=unused", "--sharing-labels=a=b", *sys.argv[1:]])
