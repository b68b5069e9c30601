"""Ends lending: stops it, withdraws the capacity, and lifts the stop once the agents have lost their rights."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection

from collector.cleanup.job import Job, listed
from collector.errors import UserError
from collector.kube import fleet
from collector.kube.fleet import Borrower, FleetNode, Release
from collector.kube.parts import BINDINGS, parts
from collector.policy.lending import withdrawal_patch
from collector.policy.nodes import LENDING_ANNOTATION, Node
from collector.policy.pods import Json
from collector.policy.resources import NOTHING, PROFILES, Amounts, Profile
from collector.wording import counted

MAX_REWRITES = 4
_PROFILE_LABEL = "cgpulse.io/profile"


class Lending:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._grants: dict[Release, Profile] = {}  # The releases that may lend.
        self._agents: dict[str, set[Release]] = {}
        self._releases: set[Release] = set()  # Those with either.
        self._nodes: dict[str, FleetNode] = {}  # Those in scope.
        self._ours: dict[str, set[Profile]] = defaultdict(set)  # By node. It outlasts the resources that showed it.
        self._self_run: set[str] = set()  # Nodes where an agent answers that belongs to no release.

    @property
    def nodes(self) -> Collection[str]:
        return self._nodes.keys()

    async def find(self) -> bool:
        """Whether there is anything to undo on the nodes."""
        await self._look()
        self._check_scope()
        self._name_foreign_resources()
        return bool(self._ours or self._stopped())

    async def _look(self) -> None:
        api, scope = self._job.api, self._job.scope
        lenders = (each for each in await parts(api, BINDINGS) if each.switch == "colocation" and each.is_power)
        self._grants = {
            each.release: profile for each in lenders if (profile := PROFILES.get(each.labels.get(_PROFILE_LABEL, "")))
        }
        self._agents = await fleet.agents(api)
        self._releases = {*self._grants}.union(*self._agents.values())
        nodes = await fleet.nodes(api, scope.selector)
        self._nodes = {name: node for name, node in nodes.items() if self._is_in_scope(name, node)}
        for name, node in self._nodes.items():
            lent = {self._grants[each] for each in self._agents.get(name, ()) if each in self._grants}
            if ours := lent | node.written | {each for each in node.advertised if each == scope.adopted}:
                self._ours[name] |= ours

    def _is_in_scope(self, name: str, node: FleetNode) -> bool:
        release, present = self._job.scope.release, self._agents.get(name, set())
        if release is None or name in self._ours:
            return True
        if lenders := present & self._grants.keys():
            return release in lenders
        # A node may have left this release's pool, unless it could be another's. A cleanup that was cut short after
        # taking the rights has left it stopped.
        was_cut_short = not self._grants and node.is_stopped and release in self._releases
        return release in present or self._grants.keys() == {release} or was_cut_short

    def _check_scope(self) -> None:
        known, release = self._releases, self._job.scope.release
        if release and release not in known:
            others = f"There are: {', '.join(sorted(map(str, known)))}. " if known else ""
            self._job.say(
                f"The release {release} has no agents. {others}For what one left behind, leave out --release."
            )
        if self._job.scope.selector and not self._nodes:
            raise UserError(f"No node matches {self._job.scope.selector}. See: kubectl get nodes --show-labels")

    def _name_foreign_resources(self) -> None:
        foreign = defaultdict(list)
        for name, node in self._nodes.items():
            for profile in node.advertised.keys() - self._ours.get(name, set()):
                foreign[profile].append(name)
        for profile, names in foreign.items():
            self._job.say(
                f"Leaving {_resources(profile)} on {listed(names)}. Another program wrote them; see --profile."
            )

    async def withdraw(self, wait: float) -> list[Borrower]:
        """Until a look finds nothing to write, so that a pod which was placed in the meantime is not missed."""
        rewrites, waiting_for, deadline = Counter[tuple[str, Profile, Amounts]](), 0, time.monotonic() + wait
        while True:
            await self._stop()
            started = time.monotonic()
            holding, unplaced = await self._borrowers()
            # Listing every pod of a large cluster is costly, so waiting rests for longer than it looks.
            rest = min(4 * (time.monotonic() - started), deadline - time.monotonic())
            if patched := await self._shrink(holding):
                rewrites.update(patched)
                if contested := {name for (name, _, _), count in rewrites.items() if count > MAX_REWRITES}:
                    raise UserError(
                        f"Something keeps advertising lent capacity on {listed(contested)}. Stop it, and run this "
                        "again. `kubectl get node NAME -o yaml --show-managed-fields` names the writer."
                    )
            if self._job.is_dry_run or not (patched or (holding and time.monotonic() < deadline)):
                if unplaced:
                    self._job.say(
                        f"{counted(unplaced, 'borrower')} with no node will stay Pending where nothing is lent."
                    )
                return holding
            if holding and not patched and len(holding) != waiting_for:
                waiting_for = len(holding)
                self._job.say(f"Waiting for {counted(waiting_for, 'borrower')} to end.")
            await self._job.settle(0 if patched else rest)
            await self._look()

    async def _stop(self) -> None:
        before = {name: node for name, node in self._nodes.items() if name in self._ours and not node.is_stopped}
        if not before:
            return
        await self._annotate(before, "stopped")
        self._job.did("Stopped", "stop", f"new lending on {listed(before)}")
        if not self._job.is_dry_run:
            await self._job.settle()
            await self._look()
            self._self_run |= {
                name
                for name in before.keys() & self._nodes.keys() - self._agents.keys()
                if self._our_figures(name, self._nodes[name]) != self._our_figures(name, before[name])
            }

    def _our_figures(self, name: str, node: FleetNode) -> dict[Profile, Node]:
        return {profile: view for profile, view in node.advertised.items() if profile in self._ours[name]}

    async def _borrowers(self) -> tuple[list[Borrower], int]:
        """Those that hold what we lent, and how many have no node."""
        profiles = set[Profile]().union(*self._ours.values())
        found = await fleet.borrowers(self._job.api, profiles) if profiles else []
        holding = [each for each in found if each.profile in self._ours.get(each.pod.node_name or "", ())]
        return holding, sum(not each.pod.node_name for each in found)

    async def _shrink(self, holding: list[Borrower]) -> list[tuple[str, Profile, Amounts]]:
        """Leaves each node just what its borrowers hold. A running agent has mostly done so already."""
        placed: dict[tuple[str | None, Profile], Amounts] = defaultdict(lambda: NOTHING)
        for pod, profile in holding:
            placed[pod.node_name, profile] += pod.lent_request
        patched = []
        for profile in set[Profile]().union(*self._ours.values()):
            removals: dict[str, Json] = {}
            reductions: dict[str, Json] = {}
            for name, node in self._nodes.items():
                if profile not in self._ours.get(name, ()) or not (view := node.advertised.get(profile)):
                    continue
                held = placed[name, profile]
                on_offer = view.lent_capacity.or_zero().at_least(view.lent_allocatable.or_zero())
                # An agent that is evicting advertises less than is held, which is not to be raised.
                left = held.at_most(on_offer)
                if (left != on_offer or not held) and (patch := withdrawal_patch(view, left, profile)):
                    (reductions if held else removals)[name] = patch
            await self._job.patch_nodes({f"{name}/status": patch for name, patch in (removals | reductions).items()})
            if removals:
                self._job.did("Removed", "remove", f"{_resources(profile)} from {listed(removals)}")
            if reductions:
                self._job.did("Cut", "cut", f"{_resources(profile)} to what borrowers hold on {listed(reductions)}")
            patched += [(name, profile, placed[name, profile]) for name in removals | reductions]
        return patched

    async def lift_stop(self) -> None:
        """Left on a node, it would keep a later installation from lending."""
        stopped = self._stopped() | (self._ours.keys() & self._nodes.keys())
        lending_on = {release for release in self._grants if not self._job.scope.ends(release)}
        if kept := {name for name in stopped if self._agents.get(name, set()) & lending_on}:
            self._job.say(f"{LENDING_ANNOTATION}=stopped stays where agents may still lend, on {listed(kept)}.")
        if lifted := stopped - kept - self._self_run:
            await self._annotate(lifted, None)
            self._job.did("Removed", "remove", f"the annotation {LENDING_ANNOTATION} from {listed(lifted)}")
        if lifted and not self._job.is_dry_run:
            await self._job.settle()
            await self._look()
            if relapsed := {name for name in lifted & self._nodes.keys() if self._nodes[name].written}:
                self._self_run |= relapsed
                self._nodes = {name: self._nodes[name] for name in relapsed}
                await self._annotate(relapsed, "stopped")
                await self._shrink((await self._borrowers())[0])
        if self._self_run:
            raise UserError(
                f"Agents can still lend with rights that are not the chart's, so {LENDING_ANNOTATION}=stopped stays on "
                f"{listed(self._self_run)}. Stop them or set their colocation mode to disabled, and run this again."
            )

    def _stopped(self) -> set[str]:
        return {name for name, node in self._nodes.items() if node.is_stopped}

    async def _annotate(self, names: Collection[str], value: str | None) -> None:
        await self._job.patch_nodes(dict.fromkeys(names, {"metadata": {"annotations": {LENDING_ANNOTATION: value}}}))  # noqa: RUF024


def _resources(profile: Profile) -> str:
    return f"{profile.cpu_name} and {profile.memory_name}"
