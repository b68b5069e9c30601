import pytest

from tests.support.cluster import container, pod, temporary_namespace
from tests.support.colocation_chart import online_shop, release_that_may_lend
from tests.support.release import temporary_release


@pytest.fixture(scope="package")
def tenants():
    """Two namespaces with a pod each. In the first, the default service account may list pods."""
    server = pod("web", container(script="exec nc -ll -p 8080 -e true", securityContext={"runAsUser": 4321}))
    with temporary_namespace() as shop, temporary_namespace() as bank:
        shop.kubectl("create", "role", "viewer", "--verb=list", "--resource=pods")
        shop.kubectl("create", "rolebinding", "viewer", "--role=viewer", f"--serviceaccount={shop.name}:default")
        bank.apply(server)
        shop.run(server)
        bank.wait("condition=Ready", "pod/web")
        yield shop, bank


@pytest.fixture(scope="package")
def release(image, tenants, tmp_path_factory):
    with temporary_release(image, tmp_path_factory.mktemp("state")) as made:
        made.apply()
        yield made


@pytest.fixture
def lending_release(image, tmp_path):
    with release_that_may_lend(image, tmp_path / "state") as made:
        yield made


@pytest.fixture
def shop(namespace):
    with online_shop(namespace):
        yield namespace
