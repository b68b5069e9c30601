"""What the cluster's version lets a resize do."""

import asyncio
import logging
from collections.abc import Callable

import httpx2

from collector.kube.api import API_ERRORS
from collector.policy.resize import Support

log = logging.getLogger(__name__)

RETRY_SECONDS = 5.0
REFRESH_SECONDS = 600.0


async def follow_resize_support(client: httpx2.AsyncClient, take: Callable[[Support], None]) -> None:
    """Until cancelled, since a cluster is upgraded under the controller."""
    while True:
        try:
            support = Support.of((await client.get("version")).raise_for_status().json()["gitVersion"])
        except (*API_ERRORS, ValueError, KeyError) as error:
            log.warning("Cannot read the API server's version, which resizing depends on: %r", error)
            await asyncio.sleep(RETRY_SECONDS)
        else:
            take(support)
            await asyncio.sleep(REFRESH_SECONDS)
