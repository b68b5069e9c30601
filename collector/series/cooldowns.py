"""Keeps a crash loop, or a node on which everything suffers at once, from flooding the event log."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from collector.loops.pacing import TokenBucket
from collector.series.subjects import Name

FIRST_PAUSE_SECONDS = 60
LONGEST_PAUSE_SECONDS = 1800
BURST = 20  # Events of one kind, after which the node makes one more each REFILL_SECONDS.
REFILL_SECONDS = 30


@dataclass(slots=True)
class _Pause:
    seconds: float
    until: float
    repeats: int = 0


class Cooldowns:
    def __init__(self, burst: int = BURST, refill_seconds: float = REFILL_SECONDS) -> None:
        self.suppressed: Counter[str] = Counter()
        self._pauses: dict[tuple[str, Name], _Pause] = {}
        self._buckets = defaultdict[str, TokenBucket](lambda: TokenBucket(burst, refill_seconds))  # By kind.

    def admit(self, kind: str, name: Name, now: float, times: int = 0) -> int | None:
        """None to leave the event out, and otherwise how many were left out before it.

        `times` is how many distinct happenings this is: 0 for a state that may merely last.
        """
        pause = self._pauses.get((kind, name))
        if (pause and now < pause.until) or not self._buckets[kind].admit(now):
            self.suppressed[kind] += times
            if pause:
                pause.repeats += times
            return None
        # The bucket bounds how many are admitted in this time, and so the size of the dictionary.
        self._pauses = {key: each for key, each in self._pauses.items() if now < each.until + LONGEST_PAUSE_SECONDS}
        is_recurring = pause and (kind, name) in self._pauses
        seconds = min(2 * pause.seconds, LONGEST_PAUSE_SECONDS) if pause and is_recurring else FIRST_PAUSE_SECONDS
        self._pauses[kind, name] = _Pause(seconds, now + seconds)
        return pause.repeats if pause else 0
