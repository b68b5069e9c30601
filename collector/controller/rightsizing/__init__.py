"""EffectiveVerticalPodAutoscalers: the leader estimates and resizes, and every replica sizes new pods."""

from collector.controller.feature import Frame
from collector.controller.rightsizing.catalog import Catalog
from collector.controller.rightsizing.gauges import Gauges
from collector.controller.rightsizing.leader import Leader
from collector.controller.rightsizing.webhook import keep_scope, size_new_pod
from collector.errors import UserError
from collector.policy.rightsizing.manager import BUILT_IN


def set_up(frame: Frame) -> None:
    for name, _ in frame.settings.rightsizing.plugins:
        if name in BUILT_IN:
            raise UserError(f"rightsizing.plugins names {name}, which is built in. Give the plug-in another type.")
    catalog, gauges = Catalog(frame), Gauges(frame.registry)

    async def right_size() -> None:
        await Leader(frame, catalog, gauges).run()

    frame.while_leading(right_size)
    if not frame.actuator.is_dry_run:  # A dry run writes no status for the webhook to read.
        frame.while_leading(keep_scope(frame, catalog))
        frame.on_admission("Pod", lambda admission: size_new_pod(catalog, admission), needs=catalog.mirrors)
