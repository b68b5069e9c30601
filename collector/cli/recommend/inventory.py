"""What the cluster says of its workloads now. It adds to a source, and a source does without it."""

import asyncio
import functools
import shutil
from collections.abc import Callable, Mapping, Sequence

from collector.cli.recommend.pod_names import possible_owners
from collector.cli.recommend.templates import API_VERSIONS, Key, Template, read_groups, read_templates
from collector.cli.recommend.tracks import Subject
from collector.errors import UserError, first_user_error
from collector.kube.kubectl import Kubectl
from collector.policy.pods import Workload

_LONGEST_PREFIX = 58  # Of a generated name.


class Inventory:
    """Asks at the first need, so bare series never cause a call. `kubectl` is None if the user said not to ask."""

    def __init__(
        self, kubectl: Kubectl | None, namespaces: Sequence[str], notify: Callable[[str], None], *, is_required: bool
    ) -> None:
        self._kubectl = kubectl
        self._namespaces = namespaces
        self._notify = notify
        self._is_required = is_required
        self._templates: Mapping[Key, Template] | None = None
        self.context: str | None = None  # Set once it has answered.
        self.may_miss_sharing = False
        self.owner_by_name = functools.cache(self._owner_by_name)

    def load(self) -> Mapping[Key, Template]:
        if self._templates is None:
            self._templates = self._ask()
        return self._templates

    def _ask(self) -> Mapping[Key, Template]:
        if not self._kubectl:
            return {}
        if self._is_required and not shutil.which("kubectl"):
            raise UserError("--kubeconfig and --context take kubectl, which is not on the PATH. Install it.")
        kubectl = self._kubectl.pinned()
        if not (kubectl.context or self._is_required):
            return {}
        try:
            kubectl.check_reachable()
            with first_user_error():
                templates = asyncio.run(self._read(kubectl))
        except UserError as error:
            if self._is_required:
                raise UserError(f"{error} To do without the cluster, give --no-cluster.") from None
            self._notify(f"Went on without the cluster's workloads. {error}")
            return {}
        self.context = kubectl.context
        return templates

    def template(self, subject: Subject) -> Template | None:
        return self.load().get(subject[:3]) if subject.kind in API_VERSIONS else None

    def _owner_by_name(self, namespace: str, pod: str) -> Workload:
        known, guesses = self.load(), list(possible_owners(pod))
        if len(pod) == _LONGEST_PREFIX + 5:
            prefix = pod[:_LONGEST_PREFIX]
            fitting = [Workload(*key[1:]) for key in known if key[0] == namespace and f"{key[2]}-".startswith(prefix)]
            guesses = fitting + guesses if len(fitting) == 1 else guesses
        return next((guess for guess in guesses if (namespace, *guess) in known), guesses[0])

    async def _read(self, kubectl: Kubectl) -> Mapping[Key, Template]:
        from collector.kube.admin import Forbidden, as_user

        async with as_user(kubectl) as api:
            try:
                groups = await read_groups(api)
            except Forbidden:  # The view role lacks this right.
                groups, self.may_miss_sharing = [], True
            return await read_templates(api, self._namespaces, groups)
