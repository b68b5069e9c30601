"""Minutes that wait for the disk. The event loop adds them and the store's thread takes them."""

from collections import deque
from collections.abc import Callable

from collector.history.rows import Minute

MAX_MINUTES = 24 * 60
MAX_ROWS = 50_000  # About 6 MiB.


class Backlog:
    def __init__(self) -> None:
        self._minutes: deque[Minute] = deque()

    def __len__(self) -> int:
        return len(self._minutes)

    def add(self, minute: Minute) -> None:
        """Past the limits the oldest go."""
        waiting = list(self._minutes)
        known = {each.key: each for each in waiting[-1].subjects} if waiting else {}
        # A subject takes more memory than its row, and rarely changes.
        subjects = [same if (same := known.get(each.key)) == each and same else each for each in minute.subjects]
        self._minutes.append(minute._replace(subjects=subjects))
        rows = sum(len(each.subjects) for each in (*waiting, minute))
        while len(self._minutes) > 1 and (len(self._minutes) > MAX_MINUTES or rows > MAX_ROWS):
            rows -= len(self._minutes.popleft().subjects)

    def drain(self, write: Callable[[Minute], None]) -> None:
        """Oldest first. One that fails stays."""
        while self._minutes:
            minute = self._minutes.popleft()
            try:
                write(minute)
            except BaseException:
                self._minutes.appendleft(minute)
                raise

    def clear(self) -> None:
        self._minutes.clear()
