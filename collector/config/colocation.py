"""The `colocation` section."""

import os
from dataclasses import replace
from fractions import Fraction
from typing import Annotated, Literal, get_args

import msgspec

from collector.config.syntax import (
    MODE,
    OBJECT,
    PERCENT,
    WAIT,
    About,
    Mode,
    Syntax,
    count_between,
    duration_between,
    one_of,
)
from collector.policy import enforcement, eviction, lending, throttle
from collector.policy.resources import PROFILES

Forecast = Literal["history", "prediction", "none"]
Writer = Literal["cgroupfs", "cri"]
ProfileName = Annotated[str, About(one_of(*PROFILES), "The names under which capacity is lent.")]


class Borrowers(msgspec.Struct, frozen=True, kw_only=True):
    """What the controller needs of the section, to know a borrower."""

    profile: ProfileName = "default"


class Colocation(msgspec.Struct, frozen=True, kw_only=True):
    """Durations are in seconds. The defaults are the policies' own."""

    mode: Annotated[Mode, About(MODE, "Lend idle capacity, enforce it and take it back.")] = "disabled"
    profile: ProfileName = "default"
    reserve: Annotated[Fraction, About(PERCENT, "The share of allocatable CPU and memory that is never lent.")] = (
        lending.DEFAULTS.cpu_reserve
    )
    writer: Annotated[
        Writer, About(one_of(*get_args(Writer)), "Set limits in the cgroup's files, or through the runtime.")
    ] = "cgroupfs"
    dead_band: Annotated[Fraction, About(PERCENT, "What is advertised stays while it is this close to right.")] = (
        lending.DEFAULTS.min_delta_ratio
    )
    increase_interval: Annotated[float, About(WAIT, "The least time between two rises of what is advertised.")] = (
        lending.DEFAULTS.increase_interval
    )
    usage_window: Annotated[
        float, About(duration_between("1s", "1m"), "Lending goes by the mean CPU and highest memory of this long.")
    ] = lending.DEFAULTS.usage_window
    state_expiration: Annotated[
        float, About(duration_between("2s", "1h"), "With no newer sample than this, nothing new is lent.")
    ] = lending.DEFAULTS.state_expiration
    forecast: Annotated[
        Forecast,
        About(
            one_of(*get_args(Forecast)), "What lending looks ahead by: the history, a TimeSeriesPrediction or nothing."
        ),
    ] = "history"
    prediction: Annotated[str, About(OBJECT, "That TimeSeriesPrediction. {node} stands for the node's name.")] = (
        "crane-system/noderesource-{node}"
    )
    serve_predictions: Annotated[
        str | None,
        About(
            Syntax("SELECTOR", str), "Answer TimeSeriesPredictions with these labels, such as cgpulse.io/node={node}."
        ),
    ] = None
    forecast_window: Annotated[float, About(duration_between("1m", "1d"), "How far ahead lending looks.")] = (
        lending.DEFAULTS.forecast_window
    )
    forecast_refresh: Annotated[float, About(duration_between("1s", "1h"), "How often the forecast is renewed.")] = (
        lending.DEFAULTS.forecast_refresh
    )
    throttle_hold: Annotated[float, About(WAIT, "How long a throttle outlasts the shortage of CPU.")] = (
        throttle.DEFAULTS.hold
    )
    surge_margin: Annotated[
        Fraction, About(PERCENT, "The share of a sudden rise in online CPU that is kept free on top of it.")
    ] = Fraction(throttle.DEFAULTS.surge_margin)
    throttle_steps: Annotated[int, About(count_between(1, 100), "The throttle's steps from nothing to all.")] = (
        throttle.DEFAULTS.steps
    )
    cpu_grace: Annotated[float, About(WAIT, "How long CPU must be short before borrowers are evicted.")] = (
        eviction.DEFAULTS.cpu_grace
    )
    memory_grace: Annotated[float, About(WAIT, "How long memory must be short before borrowers are evicted.")] = (
        eviction.DEFAULTS.memory_grace
    )
    over_limit_grace: Annotated[float, About(WAIT, "How long a borrower may stay over its lent memory.")] = (
        eviction.DEFAULTS.over_limit_grace
    )
    max_evictions: Annotated[int, About(count_between(1, 1000), "The most evictions in one eviction window.")] = (
        eviction.DEFAULTS.max_evictions
    )
    eviction_window: Annotated[float, About(duration_between("1s", "1h"), "The time over which they are counted.")] = (
        eviction.DEFAULTS.rate_window
    )
    conflict_pause: Annotated[
        float, About(WAIT, "How long to leave a container alone whose limits something else keeps changing.")
    ] = enforcement.DEFAULTS.conflict_pause

    @property
    def for_lending(self) -> lending.LendingSettings:
        return lending.LendingSettings(
            profile=PROFILES[self.profile],
            cpu_reserve=self.reserve,
            memory_reserve=self.reserve,
            min_delta_ratio=self.dead_band,
            increase_interval=self.increase_interval,
            state_expiration=self.state_expiration,
            usage_window=self.usage_window,
            forecast_window=self.forecast_window,
            forecast_refresh=self.forecast_refresh,
        )

    @property
    def for_enforcement(self) -> enforcement.EnforcementSettings:
        return replace(enforcement.DEFAULTS, page_size=os.sysconf("SC_PAGE_SIZE"), conflict_pause=self.conflict_pause)

    @property
    def for_throttle(self) -> throttle.ThrottleSettings:
        return replace(
            throttle.DEFAULTS, steps=self.throttle_steps, hold=self.throttle_hold, surge_margin=float(self.surge_margin)
        )

    @property
    def for_eviction(self) -> eviction.EvictionSettings:
        return eviction.EvictionSettings(
            memory_grace=self.memory_grace,
            cpu_grace=self.cpu_grace,
            over_limit_grace=self.over_limit_grace,
            max_evictions=self.max_evictions,
            rate_window=self.eviction_window,
        )
