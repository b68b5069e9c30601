"""Lets long work share the event loop with requests that must be answered in milliseconds."""

import asyncio
import time

SLICE_SECONDS = 0.00025  # A request takes a few turns of the loop, and waits for one slice of each busy task in each.

_slice_ends = 0.0


async def breathe() -> None:
    """Call it for each item of a long loop. It costs little, and gives way only once a slice is used up."""
    global _slice_ends
    if time.monotonic() >= _slice_ends:
        await asyncio.sleep(0)
        _slice_ends = time.monotonic() + SLICE_SECONDS
