"""Asks the API server who holds a token and what they may see, as the kubelet does."""

import asyncio
import hashlib
import logging
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, nullcontext

from lightkube import AsyncClient
from lightkube.models.authentication_v1 import TokenReviewSpec, UserInfo
from lightkube.models.authorization_v1 import ResourceAttributes, SubjectAccessReviewSpec
from lightkube.resources.authentication_v1 import TokenReview
from lightkube.resources.authorization_v1 import SubjectAccessReview

from collector.errors import AuthUnavailable, Forbidden, Unauthenticated
from collector.kube.answers import Answers
from collector.kube.api import API_ERRORS
from collector.kube.audiences import AUDIENCE, node_audience
from collector.loops.pacing import TokenBucket

log = logging.getLogger(__name__)

# The kubelet's defaults.
IDENTITY_SECONDS = 120
ALLOWED_SECONDS = 300
DENIED_SECONDS = 30

MAX_TOKENS = 512
MAX_DECISIONS = 2048
NEW_TOKENS_PER_SECOND = 5
NEW_TOKENS_BURST = 25
NAMESPACE_REVIEWS_AT_ONCE = 4
REVIEW_TIMEOUT_SECONDS = 5
_LOG_EVERY_SECONDS = 60


class Reviewer:
    def __init__(self, client: AsyncClient, node_name: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._client = client
        self._clock = clock
        self._audiences = [AUDIENCE, node_audience(node_name)]
        self._whole_node = (
            ResourceAttributes(verb="get", resource="nodes", subresource="metrics", name=node_name),
            ResourceAttributes(verb="list", resource="pods"),
        )
        self._identities = Answers[UserInfo | None](
            MAX_TOKENS, lambda user: IDENTITY_SECONDS if user else DENIED_SECONDS, clock
        )
        self._decisions = Answers[bool](MAX_DECISIONS, lambda yes: ALLOWED_SECONDS if yes else DENIED_SECONDS, clock)
        # Tokens that were good when last reviewed skip the rate limit, so a flood of bad ones locks no scraper out.
        self._known: OrderedDict[bytes, None] = OrderedDict()
        self._new_tokens = TokenBucket(NEW_TOKENS_BURST, 1 / NEW_TOKENS_PER_SECOND)
        self._namespace_reviews = asyncio.Semaphore(NAMESPACE_REVIEWS_AT_ONCE)
        self._warnings = TokenBucket(1, _LOG_EVERY_SECONDS)

    async def visible_namespaces(self, token: str, namespaces: Collection[str]) -> frozenset[str] | None:
        """Returns those of `namespaces` where the token's holder may list pods, or None if it may see everything."""
        caller = hashlib.sha256(token.encode()).digest()
        user = await self._identify(caller, token)
        for right in self._whole_node:
            if await self._may(caller, user, right):
                return None

        # A service account's own namespace shows it to be a tenant even on a node that runs none of its pods.
        asked = sorted({*namespaces, _home_namespace(user)} - {""})
        rights = (ResourceAttributes(verb="list", resource="pods", namespace=name) for name in asked)
        answers = await asyncio.gather(*(self._may(caller, user, right) for right in rights))
        allowed = frozenset(name for name, yes in zip(asked, answers, strict=True) if yes)
        if not allowed:
            raise Forbidden(
                f"{user.username} may see nothing on this node. "
                "Grant it 'get' on nodes/metrics, or 'list' on pods in a namespace that has pods here."
            )
        return allowed.intersection(namespaces)

    async def _identify(self, caller: bytes, token: str) -> UserInfo:
        is_new = caller not in self._known and caller not in self._identities
        if is_new and not self._new_tokens.admit(self._clock()):
            raise AuthUnavailable(f"More than {NEW_TOKENS_PER_SECOND} new tokens a second are arriving. Try again.")
        user = await self._identities.get(caller, lambda: self._review_token(token))
        self._known.pop(caller, None)
        if user is None:
            raise Unauthenticated(
                "Kubernetes does not accept this token; it may have expired. "
                "Make a new one with: kubectl create token SERVICE_ACCOUNT"
            )
        self._known[caller] = None
        if len(self._known) > MAX_TOKENS:
            self._known.popitem(last=False)
        return user

    async def _review_token(self, token: str) -> UserInfo | None:
        # First as a token for the API server, then as one made for cgpulse alone, which is useless elsewhere.
        for audiences in (None, self._audiences):
            async with self._asking():
                review = await self._client.create(TokenReview(spec=TokenReviewSpec(token=token, audiences=audiences)))
            status = review.status
            if status and status.authenticated and (audiences is None or {*audiences} & {*(status.audiences or ())}):
                return status.user
        return None

    async def _may(self, caller: bytes, user: UserInfo, right: ResourceAttributes) -> bool:
        async def review() -> bool:
            spec = SubjectAccessReviewSpec(
                user=user.username, uid=user.uid, groups=user.groups, extra=user.extra, resourceAttributes=right
            )
            # Only tenants queue, so that they cannot hold up a scraper of the whole node.
            async with self._asking(), self._namespace_reviews if right.namespace else nullcontext():
                status = (await self._client.create(SubjectAccessReview(spec=spec))).status
            return bool(status and status.allowed)

        return await self._decisions.get((caller, right.resource, right.namespace), review)

    @asynccontextmanager
    async def _asking(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(REVIEW_TIMEOUT_SECONDS):
                yield
        except API_ERRORS as error:
            if self._warnings.admit(self._clock()):
                log.warning(
                    "Cannot check callers with the API server: %r. "
                    "cgpulse must reach it, and needs 'create' on tokenreviews and subjectaccessreviews.",
                    error,
                )
            raise AuthUnavailable(
                "The server cannot check tokens with Kubernetes just now. Its log says why."
            ) from None


def _home_namespace(user: UserInfo) -> str:
    match (user.username or "").split(":"):
        case ["system", "serviceaccount", namespace, _]:
            return namespace
    return ""
