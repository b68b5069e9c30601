"""The real sampler over a tree, stepped by the test on a clock of its own."""

import math

from collector.sampling.layout import SECOND
from collector.sampling.metrics import BY_NAME
from collector.sampling.native import Sampler
from collector.sampling.session import Session, plan_for
from collector.series import windows
from collector.serve.exposition import Exposition
from collector.serve.health import Health
from tests.support.agent import Scrape

EPOCH_NS = 1000 * SECOND


def at(seconds):
    return EPOCH_NS + round(seconds * SECOND)


class SteppedNode:
    def __init__(self, tree, *, skip=False, descriptors=0, interval=0.1, pod_labels=(), memory_limit=None):
        self.tree = tree
        self.sampler = Sampler(plan_for(tree.cgroups, tree.proc), interval, max(1, interval), descriptors, skip=skip)
        self.session = Session(self.sampler, tree.folder / "sys", memory_limit)
        self.targets = self.session.targets
        self.health = Health(self.session)
        self.exposition = Exposition(self.targets, pod_labels)
        self.exposition.add("agent", self.health.render)
        self.seconds = None

    def sample(self, at_seconds):
        """Finds cgroups, then does what is due. The first call starts the lanes' clocks."""
        if self.seconds is None:
            self.sampler.step(at(at_seconds - 100))
            self.session.discovery.walk()
        self.session.discovery.handle_events()
        self.seconds = at_seconds
        self.sampler.step(at(at_seconds))
        while self.session.take_notices() and self.sampler.stats().unread_tables:
            self.sampler.step(at(at_seconds))
        self.targets.expire()

    def run_until(self, seconds, each=lambda now: None):
        """Samples at every fast interval, after calling `each` with its time."""
        while self.seconds < seconds - 0.05:
            now = round(self.seconds + 0.1, 3)
            each(now)
            self.sample(now)

    def value(self, path, metric):
        """The newest; None if it is absent."""
        value = self.sampler.read_at(self._select(path, metric))[1].item()
        return None if math.isnan(value) else value

    def summary(self, path, metric, from_seconds=0, to_seconds=10**6, quantiles=()):
        return windows.summarize(self.sampler, self._select(path, metric), at(from_seconds), at(to_seconds), quantiles)

    def cpu_cores(self, path):
        mean = self.summary(path, "cpu_usage_seconds").mean.item()
        return None if math.isnan(mean) else round(mean, 4)

    def scrape(self, groups="", scope=None):
        return Scrape(b"".join(self.exposition.render(self.exposition.groups(groups), scope)).decode())

    def close(self):
        self.session.discovery.close()

    def _select(self, path, metric):
        return windows.select([BY_NAME[metric]], [self.targets.cgroups[path]])
