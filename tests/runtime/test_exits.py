import types

from collector.runtime import cri_pb2 as pb
from collector.runtime.exits import ask_exit
from collector.sampling.targets import Exit, Identity, Kind


async def test_a_container_that_went_before_its_pod_had_a_name_is_asked_about_again(tree, node):
    async def container_status(container_id):
        return pb.ContainerStatus(
            metadata={"name": "app"}, state=pb.CONTAINER_EXITED, exit_code=137, reason="OOMKilled"
        )

    tree.add("/pod/container")
    node.sample(0)
    targets, cri = node.targets, types.SimpleNamespace(container_status=container_status)
    pod, container = targets.cgroups["/pod"], targets.cgroups["/pod/container"]
    targets.identify(pod, Kind.POD, Identity(pod_uid="uid"))
    targets.remove(container)
    assert await ask_exit(cri, targets, container) is None

    targets.identify(pod, Kind.POD, Identity("shop", "web", "uid"))
    assert await ask_exit(cri, targets, container) == Exit(137, is_oom=True)
    assert (container.identity.pod, container.identity.container) == ("web", "app")
