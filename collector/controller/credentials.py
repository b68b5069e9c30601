"""What the webhooks and the API server know each other by. A renewal is a whole new set."""

import hashlib
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID

from collector.serve.tls import server_context

CLOCK_SKEW_SECONDS = 3600  # A certificate starts this long before it is made.

# Shares of a lifetime.
RENEWED_AT = 1 / 2
SERVED_FROM = 1 / 4  # By then the API server and every replica have long known of it.
SERVED_UNTIL = 9 / 10


@dataclass(frozen=True)
class Credentials:
    authority: bytes  # PEM.
    made_at: float  # Unix seconds.
    expires_at: float
    context: ssl.SSLContext
    token: str = field(repr=False)  # The first part of a webhook's path, by which the API server shows who it is.

    @classmethod
    def from_pem(cls, pem: bytes, host: str) -> "Credentials | None":
        """None unless it is what `issue` makes for this host."""
        try:
            certificate, authority = x509.load_pem_x509_certificates(pem)
            names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
            context = server_context(pem, pem)
        except (ValueError, ssl.SSLError, x509.ExtensionNotFound):
            return None
        if x509.DNSName(host) not in list(names):
            return None
        made_at = certificate.not_valid_before_utc.timestamp() + CLOCK_SKEW_SECONDS
        expires_at = certificate.not_valid_after_utc.timestamp()
        token = hashlib.sha256(pem).hexdigest()[:40]  # As secret as the key.
        return cls(authority.public_bytes(Encoding.PEM), made_at, expires_at, context, token)

    def time_at(self, share: float) -> float:
        return self.made_at + share * (self.expires_at - self.made_at)


def to_serve(known: Sequence[Credentials], now: float) -> Credentials:
    """From the oldest to the newest. An old one serves until its successor is well known, if it lasts that long."""
    fit = [each for each in known if now < each.time_at(SERVED_UNTIL)] or known[-1:]
    return next((each for each in reversed(fit) if now >= each.time_at(SERVED_FROM)), fit[0])


def issue(host: str, now: float, lifetime: float) -> bytes:
    """A key, its certificate and that one's authority, as PEM. The authority's key signs once and is forgotten."""
    key, authority_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    issuer = f"cgpulse webhook authority {int(now)}"

    def sign(subject: str, holder: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType) -> bytes:
        builder = x509.CertificateBuilder(
            x509.Name.from_rfc4514_string(f"CN={issuer}"),
            x509.Name.from_rfc4514_string(f"CN={subject}"),
            holder.public_key(),
            x509.random_serial_number(),
        )
        builder = builder.not_valid_before(datetime.fromtimestamp(now - CLOCK_SKEW_SECONDS, UTC))
        builder = builder.not_valid_after(datetime.fromtimestamp(now + lifetime, UTC))
        for extension in extensions:
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints | x509.KeyUsage))
        return builder.sign(authority_key, hashes.SHA256()).public_bytes(Encoding.PEM)

    certificate = sign(
        "cgpulse webhook",
        key,
        x509.BasicConstraints(ca=False, path_length=None),
        x509.SubjectAlternativeName([x509.DNSName(host), x509.IPAddress(ip_address("127.0.0.1"))]),
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()),
    )
    authority = sign(
        issuer,
        authority_key,
        x509.BasicConstraints(ca=True, path_length=0),
        x509.KeyUsage(
            False,
            False,
            False,
            False,
            False,
            key_cert_sign=True,
            crl_sign=False,
            encipher_only=False,
            decipher_only=False,
        ),
        x509.SubjectKeyIdentifier.from_public_key(authority_key.public_key()),
    )
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()) + certificate + authority
