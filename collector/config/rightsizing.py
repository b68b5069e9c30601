"""The `rightsizing` section."""

from typing import Annotated

import msgspec

from collector.config.syntax import MODE, PAIRS, About, Address, Mode, duration_between


def _parse_plugins(text: str) -> tuple[tuple[str, str], ...]:
    return tuple((name, str(Address.parse(address))) for name, address in PAIRS.parse(text))


_PLUGINS = PAIRS._replace(metavar="TYPE=HOST:PORT,...", parse=_parse_plugins)


class Rightsizing(msgspec.Struct, frozen=True, kw_only=True):
    """Durations are in seconds."""

    mode: Annotated[Mode, About(MODE, "Recommend and apply requests for EffectiveVerticalPodAutoscalers.")] = "disabled"
    interval: Annotated[float, About(duration_between("50ms", "10m"), "How often every object is looked at.")] = 60.0
    checkpoint_interval: Annotated[
        float, About(duration_between("50ms", "1d"), "How often an object's usage is saved in the API.")
    ] = 3600.0
    deferred_patience: Annotated[
        float, About(duration_between("0s", "1d"), "How long InPlaceOrRecreate waits for a resize before it evicts.")
    ] = 300.0
    plugins: Annotated[
        tuple[tuple[str, str], ...], About(_PLUGINS, "The gRPC address of each external type of estimator.")
    ] = ()
