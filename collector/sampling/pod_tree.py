"""Narrows a host's cgroups to one pod's, for a sidecar. Kubernetes cannot tell a pod where its own cgroup is."""

import os
from dataclasses import replace
from pathlib import Path

from collector.errors import UserError
from collector.sampling.mounts import Hierarchies


def narrow_to_pod(hierarchies: Hierarchies, uid: str) -> Hierarchies:
    found = {name: folder for name, root in hierarchies.folders.items() if (folder := _find_pod(root, uid))}
    if not found:
        raise UserError(
            f"No cgroup belongs to the pod {uid!r}. Mount the host's /sys/fs/cgroup at --cgroup-root, "
            "and give --pod-uid the pod's metadata.uid."
        )
    return replace(hierarchies, folders=found, is_one_pod=True)


def _find_pod(root: Path, uid: str) -> Path | None:
    cgroupfs_name, systemd_suffix = f"pod{uid}", f"-pod{uid.replace('-', '_')}.slice"
    for parent, names, _ in os.walk(root):
        for name in names:
            if name == cgroupfs_name or name.endswith(systemd_suffix):
                return Path(parent, name)
    return None
