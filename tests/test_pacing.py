"""The token bucket behind every rate limit."""

import pytest

from collector.loops.pacing import TokenBucket


@pytest.mark.parametrize("start", [0, 123456789.1])
def test_a_bucket_admits_its_burst_and_then_one_for_each_refill(start):
    bucket = TokenBucket(25, 0.2)
    admitted = [sum(bucket.admit(start + later) for _ in range(100)) for later in (0, 0.1, 0.5, 3600)]
    assert admitted == [25, 0, 2, 25]


def test_tokens_that_are_taken_early_fall_due_in_turn_and_are_paid_back():
    bucket = TokenBucket(2, 10)
    assert [bucket.take(0) for _ in range(4)] == [0, 0, 10, 20]
    assert (bucket.admit(29), bucket.admit(30)) == (False, True)
