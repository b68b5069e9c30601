"""A stepped node with the flight recorder, and cgroups whose counters a test moves."""

from collections import Counter

from collector.recorder.recorder import Recorder
from collector.sampling.targets import Exit, Identity, Kind
from collector.series.events import EventLog
from collector.serve.burst_families import BurstFamilies
from collector.serve.exposition import Scraper
from tests.support.agent import Scrape
from tests.support.node import SteppedNode
from tests.support.trees import write_files

MIB = 1 << 20


class FakeCgroup:
    def __init__(self, tree, path, cores="max", memory_limit="max", kills_together=0, as_v1=False):
        self.tree, self.path, self._as_v1 = tree, path, as_v1
        self.usage = self.periods = self.throttled = self.held_microseconds = 0
        self.memory = MIB
        self.inactive = 0
        self.kills = self.kills_below = 0
        self.waited = dict.fromkeys(("cpu", "memory", "io"), 0)
        quota = cores if cores == "max" else round(cores * 100_000)
        fixed = {"cpu.max": f"{quota} 100000", "memory.max": memory_limit, "memory.oom.group": kills_together}
        self._written = {}
        self.save(**fixed)

    def work(self, cores=0.0, periods=0, throttled=0, **waited):
        """For one fast interval."""
        self.usage += round(cores * 100_000)
        self.periods += periods
        self.throttled += throttled
        for resource, share in waited.items():
            self.waited[resource] += round(share * 100_000)
        self.save()

    def hold(self, mebibytes, of_which_inactive=0):
        self.memory, self.inactive = mebibytes * MIB, of_which_inactive * MIB
        self.save()

    def save(self, **more):
        files = {
            "cpu.stat": f"usage_usec {self.usage}\nnr_periods {self.periods}\nnr_throttled {self.throttled}\n"
            f"throttled_usec {self.held_microseconds}\nuser_usec 0",
            "memory.current": self.memory,
            "memory.stat": f"anon {self.memory - self.inactive}\nfile {self.inactive}\ninactive_file {self.inactive}",
            "memory.events": "max 0" if self._as_v1 else f"max 0\noom_kill {self.kills_below}",
            "memory.events.local": f"oom_kill {self.kills}",
            **{f"{name}.pressure": f"some total={total}\nfull total=0" for name, total in self.waited.items()},
            **more,
        }
        self.tree.write(self.path, {name: text for name, text in files.items() if self._written.get(name) != text})
        self._written = files


class RecordedNode(SteppedNode):
    def __init__(self, tree, folder, **options):
        self.node_kills = 0
        self.as_v1 = False  # Whether the cgroups that are added lack a counter of the kills below them.
        write_files(tree.proc, {"vmstat": "oom_kill 0", "stat": "cpu 0 0 0 0 0 0 0"})
        super().__init__(tree, **options)
        self.cgroups = {}
        self.exits = {}
        self.runtime_answers = True
        self._names = {}
        self.targets.on_added.append(lambda t: t.path in self._names and self.targets.identify(t, *self._names[t.path]))
        self.events = EventLog(folder, self.sampler, "node-1", self.session.problems)
        self.recorder = Recorder(self.targets, self.events, self._ask_exit)
        BurstFamilies(self.recorder, self.events).add_to(self.exposition)

    def add(self, path, **limits):
        self.cgroups[path] = FakeCgroup(self.tree, path, as_v1=self.as_v1, **limits)
        return self.cgroups[path]

    def add_container(self, pod, instance="1", namespace="shop", container="app", parent="", **limits):
        names, path = {"namespace": namespace, "pod": pod, "pod_uid": pod}, f"{parent}/{pod}"
        self._names[path] = Kind.POD, Identity(**names)
        self._names[f"{path}/{instance}"] = Kind.CONTAINER, Identity(container=container, **names)
        if path not in self.cgroups:
            self.add(path)
        return self.add(f"{path}/{instance}", **limits)

    def kill(self, cgroup, processes=1):
        """Moves the counters that the kernel would."""
        self.node_kills += processes
        write_files(self.tree.proc, {"vmstat": f"oom_kill {self.node_kills}"})
        if cgroup:
            cgroup.kills += processes
        for path, each in self.cgroups.items() if cgroup else ():
            if f"{cgroup.path}/".startswith(f"{path}/"):
                each.kills_below += processes
                each.save()

    def end(self, cgroup, code=None, is_oom=False):
        self.exits[cgroup.path] = Exit(code, is_oom)
        self.tree.remove(self.cgroups.pop(cgroup.path).path)

    def delete(self, container):
        """With its pod, so that the runtime no longer knows it."""
        self.end(container)
        self.end(self.cgroups[container.path.rpartition("/")[0]])

    async def run(self, seconds, each=lambda now: None):
        """The recorder looks once a second."""
        if self.seconds is None:
            self.sample(0)
            await self.recorder.look()
        end = self.seconds + seconds
        while self.seconds < end - 0.05:
            self.run_until(min(self.seconds + 1, end), each)
            await self.recorder.look()

    def scrape(self, groups="bursts,totals", scope=None, scraper=None, address=None):
        """By default as a scraper that has never been here."""
        who = Scraper(address, scraper or object())
        chunks = self.exposition.render(self.exposition.groups(groups), scope, who)
        return Scrape(b"".join(chunks).decode())

    def kills(self):
        by_name = Counter()
        for each in self.scrape().find("cgpulse_oom_kills_total"):
            by_name[each.labels.get("pod") or each.labels["id"]] += each.value
        return dict(+by_name)

    def recorded(self, kind=None):
        return [entry.event for entry in self.events.entries.values() if kind in (None, entry.event.kind)]

    async def _ask_exit(self, target):
        return self.exits[target.path] if self.runtime_answers else None
