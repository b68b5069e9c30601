"""Splitting a node's usage into the online pods' and the borrowers'."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray


def online_usage(node: ArrayLike, borrowers: ArrayLike = (), exclusive_idle: ArrayLike = 0) -> NDArray[np.float64]:
    """The node's usage less the borrowers', in any one unit, for one sweep or a series of them.

    `borrowers` has a row for each container, shaped like `node`. NaN means no sample: a borrower's subtracts nothing,
    and the node's stays NaN. `exclusive_idle` is the idle time of pinned CPUs, on which nobody else can run.
    """
    borrowed = np.nansum(np.asarray(borrowers, dtype=np.float64), axis=0)
    return np.asarray(np.maximum(np.asarray(node, dtype=np.float64) - borrowed, 0) + exclusive_idle)


def exclusive_idle(busy: Iterable[float]) -> float:
    """Idle millicores of the pinned CPUs, given how busy each is, from 0 to 1. One with no figure counts as idle."""
    return sum(1000 * (1 - min(share, 1)) if share > 0 else 1000 for share in busy)
