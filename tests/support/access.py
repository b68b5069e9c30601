"""HTTP requests with tokens and certificates, each on a new connection."""

import contextlib
import http.client
import ssl
from typing import NamedTuple

from collector.config import Address


class Reply(NamedTuple):
    status: int
    text: str


def served_certificate(address):
    parsed = Address.parse(address)
    return ssl.get_server_certificate((parsed.host, parsed.port), timeout=60).encode()


def trusting(authority, certificate_file=None, key_file=None):
    context = ssl.create_default_context(cadata=authority.decode())
    if certificate_file:
        context.load_cert_chain(certificate_file, key_file)
    return context


def get(address, path, token=None, tls=None, timeout=60):
    if tls:
        connection = http.client.HTTPSConnection(address, timeout=timeout, context=tls)
    else:
        connection = http.client.HTTPConnection(address, timeout=timeout)
    with contextlib.closing(connection):
        connection.request("GET", path, headers={"Authorization": f"Bearer {token}"} if token else {})
        response = connection.getresponse()
        return Reply(response.status, response.read().decode())
