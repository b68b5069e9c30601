"""Spaces out the writes to one object, so that two writers who disagree do not flood the API server."""

import math
from dataclasses import dataclass

LONGEST_PAUSE_SECONDS = 120.0
CALM_SECONDS = 60.0  # An object that has stayed right for this long starts again from the first pause.
UNDONE_BEFORE_WARNING = 3


@dataclass(slots=True)
class Backoff:
    first_pause: float
    pause: float = 0.0
    resume_at: float = -math.inf
    undone: int = 0  # Writes since the last calm that had to be made again.

    @property
    def is_conflict(self) -> bool:
        return self.undone >= UNDONE_BEFORE_WARNING

    def note_write(self, now: float, *, was_undone: bool) -> None:
        if now > self.resume_at + CALM_SECONDS:
            self.pause, self.undone = 0.0, 0
        self.pause = min(max(self.first_pause, 2 * self.pause), LONGEST_PAUSE_SECONDS)
        self.resume_at = now + self.pause
        self.undone += was_undone
