"""TLS for both servers. Each new connection looks at the files, so a change needs no timer and no restart."""

import logging
import ssl
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from collector.config import CommonSettings
from collector.errors import UserError

log = logging.getLogger(__name__)


class _Pem(NamedTuple):
    certificate: bytes
    key: bytes
    client_ca: bytes | None


class _Loaded(NamedTuple):
    http: ssl.SSLContext
    grpc: grpc.ServerCertificateConfiguration


def uses_tls(settings: CommonSettings) -> bool:
    return any(
        (settings.tls_cert_file, settings.tls_self_signed, settings.tls_client_ca_file, settings.kubernetes_auth)
    )


def load_tls(settings: CommonSettings) -> "Tls | None":
    """Returns None where the settings ask for plain text."""
    certificate, key, client_ca = settings.tls_cert_file, settings.tls_key_file, settings.tls_client_ca_file
    if certificate and key:
        return Tls(lambda: _Pem(_read(certificate), _read(key), _read(client_ca) if client_ca else None))
    if uses_tls(settings):
        made = _make_self_signed(settings.served_node)
        return Tls(lambda: _Pem(*made, _read(client_ca) if client_ca else None))
    return None


def reloading(current: Callable[[], ssl.SSLContext]) -> ssl.SSLContext:
    """A context that asks for the one to use at each new connection."""

    class Reloading(ssl.SSLContext):
        # Unlike a swap in the SNI callback, this also drops the sessions that a removed authority vouched for.
        def wrap_bio(self, *args: Any, **kwargs: Any) -> ssl.SSLObject:
            return current().wrap_bio(*args, **kwargs)

    return Reloading(ssl.PROTOCOL_TLS_SERVER)


def server_context(certificate: bytes, key: bytes) -> ssl.SSLContext:
    """From PEM. Raises SSLError unless they are a pair."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    with _as_file(certificate) as certificate_file, _as_file(key) as key_file:
        context.load_cert_chain(certificate_file, key_file, password="")  # Without one, OpenSSL would prompt.
    return context


class Tls:
    """The newest certificate, key and client authority that were usable together."""

    def __init__(self, read: Callable[[], _Pem]) -> None:
        self._read = read
        self._lock = threading.Lock()  # gRPC asks from its own threads.
        self._seen = read()
        self._loaded = _load(self._seen)
        self._complaint: str | None = None

    def http_context(self) -> ssl.SSLContext:
        """A client certificate is verified if sent but not demanded, so that probes reach the health paths."""
        return reloading(lambda: self._current().http)

    def grpc_credentials(self) -> grpc.ServerCredentials:
        """With a client authority every connection needs a certificate: grpcio cannot make it optional."""
        serving = self._current()

        def changed() -> grpc.ServerCertificateConfiguration | None:
            nonlocal serving
            previous, serving = serving, self._current()
            return None if serving is previous else serving.grpc

        return grpc.dynamic_ssl_server_credentials(
            serving.grpc,
            changed,  # type: ignore[arg-type]  # The stubs leave out the documented None.
            require_client_authentication=self._seen.client_ca is not None,
        )

    def _current(self) -> _Loaded:
        with self._lock:
            try:
                pem = self._read()
                if pem != self._seen:
                    self._seen = pem
                    self._loaded = _load(pem)
                    self._complaint = None
                    log.info("Reloaded the TLS files.")
            except UserError as error:
                if str(error) != self._complaint:
                    log.warning("Keeping the previous TLS files. %s", error)
                self._complaint = str(error)
            return self._loaded


def _read(path: Path) -> bytes:
    try:
        return path.read_text("utf-8-sig", errors="replace").encode()
    except OSError as error:
        raise UserError(f"Cannot read the TLS file {path}: {error.strerror}.") from None


def _load(pem: _Pem) -> _Loaded:
    try:
        context = server_context(pem.certificate, pem.key)
    except ssl.SSLError as error:
        raise UserError(
            f"--tls-cert-file and --tls-key-file are not a usable pair ({error.reason or 'not PEM'}). "
            "Give a PEM certificate chain and its own PEM key, without a passphrase."
        ) from None
    if pem.client_ca is not None:
        context.verify_mode = ssl.CERT_OPTIONAL
        try:
            with _as_file(pem.client_ca) as client_ca:
                context.load_verify_locations(client_ca)
        except ssl.SSLError:
            raise UserError(
                "--tls-client-ca-file is not usable. Give the PEM certificates of the authorities that sign clients."
            ) from None
    return _Loaded(context, grpc.ssl_server_certificate_configuration([(pem.key, pem.certificate)], pem.client_ca))


@contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """`ssl` loads only from paths. This way it checks the very bytes that gRPC gets, and no key is written to disk."""
    with tempfile.TemporaryFile(dir="/dev/shm") as file:  # conda-forge's Python has no memfd_create.
        file.write(content)
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}"


def _make_self_signed(node_name: str) -> tuple[bytes, bytes]:
    # In a child, so that the cryptography package does not stay resident.
    command = [sys.executable, "-P", "-m", "collector.serve.self_signed", node_name]
    certificate, key = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split(b"\0")
    return certificate, key
