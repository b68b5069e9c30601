"""Sets up the features that are switched on, and runs their mirrors and loops."""

import asyncio
import importlib
from collections.abc import Callable, Mapping

import httpx2
from prometheus_client import CollectorRegistry

from collector.actuator.api import ApiSender
from collector.actuator.cluster import ClusterActuator, Outlet
from collector.config import ControllerSettings
from collector.controller.admission import Admissions
from collector.controller.feature import FEATURES, Frame
from collector.controller.mirrors import Mirrors
from collector.errors import UserError
from collector.loops.problems import Problems
from collector.policy.resources import PROFILES


class Assembly:
    def __init__(
        self,
        settings: ControllerSettings,
        client: httpx2.AsyncClient,
        problems: Problems,
        time_to_write: Callable[[], float],
        features: Mapping[str, str] = FEATURES,
    ) -> None:
        self.problems = problems
        self.registry = CollectorRegistry()
        self.mirrors = Mirrors(client, PROFILES[settings.colocation.profile], problems)
        self.admissions = Admissions(self.registry)
        self.outlet = Outlet(ApiSender(client), self.registry, settings.write_rate, time_to_write)
        self.frames: dict[str, Frame] = {}
        for name, module in features.items():
            if (mode := getattr(settings, name).mode) != "disabled":
                actuator = ClusterActuator(self.outlet, is_dry_run=mode == "dry-run")
                self.frames[name] = Frame(name, settings, self.mirrors, client, actuator, self.registry, problems)
                importlib.import_module(module).set_up(self.frames[name])
        if not self.frames:
            flags = ", ".join(f"--{name}-mode" for name in features)
            raise UserError(f"The controller has nothing to do. Set one of {flags} to dry-run or active.")

    async def follow(self) -> None:
        """What every replica does."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.mirrors.run())
            tasks.create_task(self.outlet.events.run())

    async def lead(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for frame in self.frames.values():
                for loop in frame.leader_loops:
                    job = f"{frame.name} ({getattr(loop, '__qualname__', 'a loop')})"
                    tasks.create_task(self.problems.keep_running(job, loop))
