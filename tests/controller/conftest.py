import pytest

from tests.support.fake_cluster import FakeCluster


@pytest.fixture
async def api(tmp_path):
    async with FakeCluster(tmp_path).serving() as served:
        yield served
