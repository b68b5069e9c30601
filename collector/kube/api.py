"""The one place that makes a Kubernetes client. Import it only when the API is needed: lightkube is heavy."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import httpx2
import msgspec
import yaml
from lightkube import AsyncClient, ConfigError, KubeConfig, SingleConfig
from lightkube.config import client_adapter

from collector.errors import UserError
from collector.kube.ref import FIELD_MANAGER

# Everything that a call raises when the API server refuses it or cannot be reached.
API_ERRORS = (httpx2.HTTPError, ConfigError, OSError, msgspec.DecodeError)

Client = TypeVar("Client")


def connect(kubeconfig: Path | None) -> AsyncClient:
    return _configured(kubeconfig, lambda config: AsyncClient(config, field_manager=FIELD_MANAGER))


def connect_plainly(kubeconfig: Path | None) -> httpx2.AsyncClient:
    """With lightkube's address, TLS and credentials, but without its models."""
    return _configured(kubeconfig, lambda config: client_adapter.AsyncClient(config, client_adapter.ConnectionParams()))


def _configured(kubeconfig: Path | None, make: Callable[[SingleConfig], Client]) -> Client:
    """Uses `kubeconfig`, or else the pod's service account, whose token is read again once it has expired.

    $KUBECONFIG and ~/.kube/config are left alone: an agent must not act on whichever cluster its user last looked at.
    """
    logging.getLogger("httpx2").setLevel(logging.WARNING)  # It logs every request.
    try:
        config = KubeConfig.from_file(kubeconfig) if kubeconfig else KubeConfig.from_service_account()
        context = config.get()
        assert context
        return make(context)
    # lightkube does not validate the file, so a malformed one fails in any of these ways.
    except (ConfigError, OSError, yaml.YAMLError, LookupError, ValueError, TypeError, AttributeError, AssertionError):
        # The cause stays out of the message, since a parser's error can quote the credentials.
        if kubeconfig:
            raise UserError(
                f"Cannot use --kubeconfig {kubeconfig}. It must be readable, and its current context must name a "
                f"cluster and a user. Check it with: kubectl --kubeconfig {kubeconfig} auth whoami"
            ) from None
        raise UserError(
            "Cannot reach Kubernetes: there is no service account here. "
            "Run in a pod with automountServiceAccountToken: true, or pass --kubeconfig."
        ) from None
