import asyncio
import itertools
from unittest.mock import AsyncMock

import grpc
import pytest

from collector.client import Client, Selector
from collector.client import cgpulse_pb2 as pb
from collector.errors import UserError
from collector.serve.rpc import _bound
from tests.support.agent import eventually, run_agent


def test_one_that_stops_reading_holds_up_nobody_and_later_gets_every_frame(tree):
    for number in range(200):
        tree.add(f"/c{number}")
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with (
        run_agent(*tree.arguments, "--detail-interval=100ms") as agent,
        grpc.insecure_channel(agent.grpc, small_window) as channel,
        Client(agent.grpc) as client,
    ):
        subscribe = channel.unary_stream("/cgpulse.v1.Collector/Subscribe", response_deserializer=pb.Frame.FromString)
        stalled = subscribe(b"")
        first = next(stalled).cursor.sequence

        others = [f.cursor.sequence for f in itertools.islice(client.subscribe(selector=Selector(paths="/")), 30)]
        assert others == list(range(others[0], others[0] + 30))

        late = [frame.cursor.sequence for frame in itertools.islice(stalled, 30)]
        assert late == list(range(first + 1, first + 31))
        stalled.cancel()
        eventually(lambda: client.status().subscribers == 0)


@pytest.mark.parametrize("is_refused", [False, True])
async def test_an_answer_that_fails_because_the_caller_has_gone_is_a_cancellation_and_no_fault(is_refused):
    async def handle(context):
        if is_refused:
            raise UserError("No.")
        await context.write(b"")

    context = AsyncMock(
        **dict.fromkeys(["write.side_effect", "abort.side_effect"], grpc._cython.cygrpc.ExecuteBatchError)
    )
    with pytest.raises(asyncio.CancelledError):
        await _bound(handle).stream_stream(None, context)
