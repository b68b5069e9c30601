"""Decides who may read from a listener, and which namespaces they see."""

import hashlib
import hmac
import logging
import re
from collections.abc import Collection
from pathlib import Path

from collector.config import Address, CommonSettings
from collector.errors import AuthUnavailable, Unauthenticated, UserError
from collector.serve.tls import uses_tls

log = logging.getLogger(__name__)

_TOKEN = re.compile(r"[!-~]{1,8000}")  # What fits in a header, over HTTP and gRPC alike.


class Guard:
    """Admits the callers of one listener. Any one of the configured credentials is enough."""

    def __init__(self, settings: CommonSettings, address: Address) -> None:
        self._shared_token = _SharedToken(settings.token_file) if settings.token_file else None
        self._trusts_certificates = settings.tls_client_ca_file is not None
        self._kubernetes = None
        if settings.kubernetes_auth:
            from collector.kube.api import connect
            from collector.kube.auth import Reviewer

            self._kubernetes = Reviewer(connect(settings.kubeconfig), settings.served_node)

        self._takes_tokens = bool(self._shared_token or self._kubernetes)
        self._is_open = not self._takes_tokens and not self._trusts_certificates
        if settings.allow_anonymous and not self._is_open:
            raise UserError(
                "--allow-anonymous contradicts --token-file, --kubernetes-auth and --tls-client-ca-file. "
                "Remove it to require credentials, or remove those to let everyone in."
            )
        if address.is_loopback:
            return
        if self._is_open and not settings.allow_anonymous:
            raise UserError(
                f"Refusing to serve {address} to anyone who can reach it. Require credentials with --token-file, "
                "--kubernetes-auth or --tls-client-ca-file, listen on 127.0.0.1, or pass --allow-anonymous."
            )
        if self._takes_tokens and not uses_tls(settings):
            log.warning("Tokens sent to %s are not encrypted. Set --tls-cert-file and --tls-key-file.", address)

    async def admit(
        self, authorization: str | None, has_client_certificate: bool, namespaces: Collection[str]
    ) -> frozenset[str] | None:
        """Returns those of `namespaces` that the caller may see, or None if it may see the whole node."""
        if self._is_open or (self._trusts_certificates and has_client_certificate):
            return None
        if not self._takes_tokens:
            raise Unauthenticated("This server needs a client certificate signed by the authority that it trusts.")
        scheme, _, token = (authorization or "").partition(" ")
        token = token.strip()
        if scheme.lower() != "bearer" or not _TOKEN.fullmatch(token):
            raise Unauthenticated("This server needs a token. Send it as 'Authorization: Bearer TOKEN'.")
        try:
            if self._shared_token and self._shared_token.matches(token):
                return None
        except AuthUnavailable:
            if not self._kubernetes:
                raise
        if self._kubernetes:
            return await self._kubernetes.visible_namespaces(token, namespaces)
        raise Unauthenticated("The token is wrong. Send the one in the server's --token-file.")


class _SharedToken:
    """Reads its file at every check, so that replacing or removing the file revokes the token at once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._was_usable = True
        self._read()

    def matches(self, token: str) -> bool:
        try:
            expected = self._read()
        except UserError as error:
            if self._was_usable:
                log.error("%s", error)
            self._was_usable = False
            raise AuthUnavailable("The server cannot read its token file. Its log says why.") from None
        self._was_usable = True
        # Digests are equally long, so the time taken does not reveal the token's length either.
        return hmac.compare_digest(_digest(token), _digest(expected))

    def _read(self) -> str:
        try:
            token = self._path.read_text("utf-8-sig", errors="replace").strip()
        except OSError as error:
            raise UserError(f"Cannot read --token-file {self._path}: {error.strerror}.") from None
        if not _TOKEN.fullmatch(token):
            raise UserError(
                f"--token-file {self._path} must hold one token of up to 8000 ASCII characters, with no spaces. "
                "Make one with: openssl rand -hex 32"
            )
        return token


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
