"""The agent's sampling and gRPC calls for one user's command: no port, no files that outlast it, and no acting."""

import asyncio
import contextlib
import tempfile
from collections.abc import AsyncIterator

from collector.config import Settings
from collector.runtime.node import Node
from collector.sampling.session import Session, plan_for
from collector.serve.access import Guard
from collector.serve.health import Health
from collector.serve.rpc import RpcServer
from collector.serve.service import SampleService


@contextlib.asynccontextmanager
async def running_privately(settings: Settings) -> AsyncIterator[str]:
    """Gives its gRPC address once it is ready."""
    plan = plan_for(settings.cgroup_root, settings.proc_root, settings.pod_uid)
    session = Session.for_plan(plan, settings.interval, settings.detail_interval, settings.sys_root)
    node = Node(settings, session)
    unguarded = Settings()  # The guard is the socket's folder, which only this user may enter.
    service = SampleService(session, Health(session), settings.node_name)
    rpc = RpcServer([service], session.targets, Guard(unguarded, unguarded.grpc))
    with tempfile.TemporaryDirectory(prefix="cgpulse-") as folder:
        address = f"unix:{folder}/agent"
        async with rpc.listen_at(address, None), asyncio.TaskGroup() as group:
            tasks = [group.create_task(part.run()) for part in (session, node)]
            await node.wait_until_complete()
            await session.wait_until_complete()
            await rpc.set_ready(True)
            yield address
            for task in tasks:
                task.cancel()
