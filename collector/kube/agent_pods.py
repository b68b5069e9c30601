"""How the chart's agents are recognised and dialled, by a command and by the controller alike."""

import ssl

from collector.policy.pods import Json

AGENT_LABELS = "app.kubernetes.io/name=cgpulse,app.kubernetes.io/component=agent"


def grpc_port(pod: Json) -> int | None:
    ports = {port.get("name"): port for each in pod["spec"]["containers"] for port in each.get("ports") or ()}
    return int(ports["grpc"]["containerPort"]) if "grpc" in ports else None


def unverified_tls() -> ssl.SSLContext:
    """For gRPC with an agent, whose certificate is mostly its own. Something else must vouch for the far end."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    return context
