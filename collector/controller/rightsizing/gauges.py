"""Right-sizing's metrics. None has a series for each object: those figures are in the objects' status."""

from prometheus_client import CollectorRegistry, Counter, Gauge


class Gauges:
    def __init__(self, registry: CollectorRegistry) -> None:
        def gauge(name: str, help: str, *labels: str) -> Gauge:
            return Gauge(f"cgpulse_rightsizing_{name}", help, labels, registry=registry)

        self.passes = Counter("cgpulse_rightsizing_passes", "Passes over all autoscalers.", registry=registry)
        self.pass_seconds = gauge("last_pass_seconds", "How long the last pass took.")
        self.autoscalers = gauge("autoscalers", "Autoscalers, by the reason of their state.", "state")
        self.failing_agents = gauge("failing_agents", "Agents whose last call failed.")
        self.backlog = gauge("backlog", "Work that waits its turn.", "of")
        self.requested = gauge("requested", "Cores or bytes that containers with a target request.", "resource")
        self.recommended = gauge("recommended", "Cores or bytes in the targets of those containers.", "resource")

    def clear(self) -> None:
        """For a replica that no longer leads."""
        for each in (self.autoscalers, self.backlog, self.requested, self.recommended):
            each.clear()
        self.failing_agents.set(0)
