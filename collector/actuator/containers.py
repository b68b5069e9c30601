"""Ending a container through the runtime."""

from collector.actuator.actuator import Vanished, WriteFailed
from collector.runtime import cri_pb2 as pb
from collector.runtime.cri import Cri, CriError, NotFoundError


async def kill(cri: Cri | None, container_id: str) -> None:
    if not cri:
        raise WriteFailed("That takes the container runtime. Leave out --cri-socket none.")
    try:
        await cri.call("StopContainer", pb.StopContainerRequest(container_id=container_id), pb.StopContainerResponse)
    except NotFoundError:
        raise Vanished from None
    except CriError as error:
        raise WriteFailed(f"The container runtime did not stop it: {error}. Check that it runs.") from None
