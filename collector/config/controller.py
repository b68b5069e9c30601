"""The controller's settings."""

from typing import Annotated

from collector.config.amplification import Amplification
from collector.config.colocation import Borrowers
from collector.config.common import CommonSettings
from collector.config.rightsizing import Rightsizing
from collector.config.sharing import Sharing
from collector.config.syntax import ADDRESS, KUBERNETES_NAME, About, Address, count_between, duration_between


class ControllerSettings(CommonSettings, frozen=True, kw_only=True):
    """Durations are in seconds."""

    http: Annotated[Address, About(ADDRESS, "Where to serve Prometheus metrics and health.")] = Address(
        "127.0.0.1", 9812
    )
    webhook: Annotated[Address, About(ADDRESS, "Where to serve the admission webhooks.")] = Address("127.0.0.1", 9813)
    namespace: Annotated[
        str, About(KUBERNETES_NAME, "The namespace of the controller's Lease, Secret and Service.")
    ] = "cgpulse"
    name: Annotated[str, About(KUBERNETES_NAME, "Their name.")] = "cgpulse-controller"
    lease_duration: Annotated[
        float, About(duration_between("2s", "5m"), "How long after a leader falls silent another takes over.")
    ] = 15.0
    certificate_lifetime: Annotated[
        float, About(duration_between("6s", "3650d"), "How long a webhook certificate lasts. It is renewed halfway.")
    ] = 90 * 86400.0
    write_rate: Annotated[int, About(count_between(1, 1000), "The most writes to the API in a second.")] = 20
    colocation: Borrowers = Borrowers()
    sharing: Sharing = Sharing()
    rightsizing: Rightsizing = Rightsizing()
    amplification: Amplification = Amplification()
