"""Folds each track into its workload's summary as it arrives, so memory does not grow with the history."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from collector.cli.recommend.tracks import CPU, KILLS, MEMORY, MEMORY_REQUEST, UNKNOWN, Scope, Spec, Subject, Track
from collector.policy.rightsizing.sampled import Sampling
from collector.policy.rightsizing.summary import UsageSummary

_COUNTED = (KILLS, "cpu_periods", "cpu_throttled_periods")


@dataclass(slots=True)
class _Life:
    start: float = math.inf
    end: float = -math.inf
    seconds: float = 0
    spec: Spec = UNKNOWN


class Pool:
    """One container of a workload, over all its pods."""

    def __init__(self, samplings: Collection[Sampling]) -> None:
        self.usage = UsageSummary(samplings)
        self.counts: dict[str, float] = {}  # Only of what the source has figures for.
        self.unsized_kill = -math.inf  # The time of the last OOM kill at which the request is unknown.
        self.is_guessed = True
        self.step = 0.0
        self._lives: dict[str | None, _Life] = {}

    def add(self, track: Track) -> None:
        others = {name: values for name, values in track.columns.items() if name not in (CPU, MEMORY)}
        cpu, memory = track.columns[CPU], track.columns[MEMORY]
        self.usage.add(track.times, cpu, memory, step=track.step, columns=others, replica=track.pod or "")
        for name in _COUNTED:
            if name in others and not np.isnan(others[name]).all():
                self.counts[name] = self.counts.get(name, 0) + float(np.nansum(others[name]))
        if KILLS in others:
            is_unsized = (others[KILLS] > 0) & np.isnan(others.get(MEMORY_REQUEST, math.nan))
            self.unsized_kill = float(track.times[is_unsized].max(initial=self.unsized_kill))
        self.is_guessed &= track.is_guessed
        self.step = max(self.step, track.step)
        life = self._lives.setdefault(track.pod, _Life())
        life.start = min(life.start, float(track.times[0]))
        life.seconds += len(track.times) * track.step
        if (end := float(track.times[-1]) + track.step) > life.end:
            life.end, life.spec = end, track.spec

    @property
    def end(self) -> float:
        return max(life.end for life in self._lives.values())

    @property
    def pods_seen(self) -> int | None:
        return None if None in self._lives else len(self._lives)

    @property
    def spec(self) -> Spec:
        """Of the newest among the last pods, which in a rollout has the newest template."""
        lately = self.end - 2 * self.step
        last = (life for life in self._lives.values() if life.end >= lately)
        return max(last, key=lambda life: (life.spec != UNKNOWN, life.start)).spec

    def pods_at_the_end(self) -> int:
        """At one moment, so that a pod and its replacement are one. The last rows may not be in for every pod."""
        last = self.end - self.step / 2
        counts = (
            sum(life.start <= moment < life.end for life in self._lives.values())
            for moment in (last, last - self.step, last - 2 * self.step)
        )
        return sorted(counts)[1] or 1

    def pods_on_average(self, until: float) -> float:
        lives = self._lives.values()
        return sum(life.seconds for life in lives) / (until - min(life.start for life in lives))


class Pools(dict[Subject, Pool]):
    def __init__(self, scope: Scope, samplings: Collection[Sampling]) -> None:
        self._scope = scope
        self._samplings = samplings
        self.end = -math.inf  # Of all containers' rows, also those out of scope.

    def add(self, track: Track) -> None:
        if not track.subject.is_bare:
            self.end = max(self.end, float(track.times[-1]) + track.step)
        if self._scope.holds(track.subject):
            if track.subject not in self:
                self[track.subject] = Pool(self._samplings)
            self[track.subject].add(track)
