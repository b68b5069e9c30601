"""The settings that the agent and the controller both have."""

from pathlib import Path
from typing import Annotated, Literal, get_args

import msgspec

from collector.config.syntax import FILE, SWITCH, About, one_of
from collector.errors import UserError

LogLevel = Literal["debug", "info", "warning", "error"]


class CommonSettings(msgspec.Struct, frozen=True, kw_only=True):
    kubeconfig: Annotated[Path | None, About(FILE, "How to reach the Kubernetes API from outside a pod.")] = None
    token_file: Annotated[Path | None, About(FILE, "Admit callers that present this file's bearer token.")] = None
    tls_cert_file: Annotated[Path | None, About(FILE, "Serve TLS with this PEM certificate chain.")] = None
    tls_key_file: Annotated[Path | None, About(FILE, "The certificate's PEM private key.")] = None
    tls_self_signed: Annotated[
        bool, About(SWITCH, "Without --tls-cert-file, serve TLS with a certificate made at start.")
    ] = False
    tls_client_ca_file: Annotated[
        Path | None, About(FILE, "Admit callers whose certificate one of these PEM authorities signed.")
    ] = None
    kubernetes_auth: Annotated[bool, About(SWITCH, "Admit callers by their Kubernetes tokens and rights.")] = False
    allow_anonymous: Annotated[bool, About(SWITCH, "Admit anyone, even on an address that is not loopback.")] = False
    log_level: Annotated[LogLevel, About(one_of(*get_args(LogLevel)), "The least severe messages to log.")] = "info"

    def __post_init__(self) -> None:
        if (self.tls_cert_file is None) != (self.tls_key_file is None):
            raise UserError("TLS needs both --tls-cert-file and --tls-key-file. Set the two, or neither.")

    @property
    def served_node(self) -> str:
        """The node whose figures callers ask for. Empty for every node."""
        return ""
