"""Sorts rows that come in any order into their series, holding each row once."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

_BATCH_ROWS = 1 << 19  # Sorted at a time: many for each series, and few beside a large file.


class Names(dict[str, int]):
    """Numbers the series as they first appear. Spaces around a name do not count, and an empty one is a KeyError."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}

    def __missing__(self, cell: str) -> int:
        if not (name := cell.strip()):
            raise KeyError(cell)
        self[cell] = self.numbers.setdefault(name, len(self.numbers))
        return self[cell]

    def of(self, cells: Sequence[str]) -> NDArray[np.int32]:
        return np.fromiter(map(self.__getitem__, cells), np.int32, len(cells))


class SeriesRows:
    def __init__(self, width: int) -> None:
        """`width` is the number of columns, of which the first is the time."""
        self.count = 0
        self._width = width
        self._waiting: list[Sequence[NDArray[np.number]]] = []
        self._filed = 0
        self._series: dict[int, bytearray] = {}  # Unlike a list of chunks, each grows in place.

    def add(self, chunk: Sequence[NDArray[np.number]]) -> None:
        """The series' numbers, and then the columns."""
        self._waiting.append(chunk)
        self.count += len(chunk[0])
        if self.count - self._filed >= _BATCH_ROWS:
            self._file()

    def tables(self) -> Iterator[NDArray[np.float64]]:
        """Each series' columns, by its number, in order of time. Of rows with one time, the highest values count."""
        self._file()
        for number in sorted(self._series):
            rows = np.frombuffer(self._series.pop(number)).reshape(-1, self._width)
            if not (rows[1:, 0] > rows[:-1, 0]).all():
                rows = rows[rows[:, 0].argsort()]
                rows = np.fmax.reduceat(rows, _firsts(rows[:, 0]))
            yield rows.T

    def _file(self) -> None:
        if self.count == self._filed:
            return
        numbers, *columns = map(np.concatenate, zip(*self._waiting, strict=True))
        self._waiting, self._filed = [], self.count
        # The narrower type gets a radix sort.
        order = numbers.astype(np.min_scalar_type(numbers.max())).argsort(kind="stable")
        numbers, rows = numbers[order], np.stack(columns, axis=1, dtype=np.float64).take(order, axis=0)
        firsts = _firsts(numbers)
        for number, part in zip(numbers[firsts].tolist(), np.split(rows, firsts[1:]), strict=True):
            self._series.setdefault(number, bytearray()).extend(part.data)


def _firsts(values: NDArray[np.number]) -> NDArray[np.intp]:
    """Where each run of equal values starts."""
    return np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]]))
