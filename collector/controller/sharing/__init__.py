"""Keeps a group of pods within a slice of each node: limits are set at admission, and follow by in-place resize."""

import logging

from collector.controller.feature import Frame
from collector.controller.sharing.keeper import Keeper
from collector.controller.sharing.roster import Roster
from collector.controller.sharing.webhook import Webhook

log = logging.getLogger(__name__)


def set_up(frame: Frame) -> None:
    for warning in frame.settings.sharing.warnings():
        log.warning("%s", warning)
    roster = Roster(frame)
    needs = roster.pods, roster.nodes, roster.limit_ranges
    frame.on_admission("Pod", Webhook(roster, frame.actuator).admit, needs, accepts_stale=True)
    frame.while_leading(Keeper(roster, frame).run)
