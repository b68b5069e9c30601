"""Prints each invariant with its figure, and keeps what a failure needs."""

import pickle
import shutil
import time

from tests.lab.soak.checks import CHECKS

_SHOWN = 8
_STARTED = time.monotonic()


def say(text):
    print(f"{time.monotonic() - _STARTED:5.0f} s  {text}", flush=True)


def report(record, folder, *, is_complete):
    """Whether the run passed. If so `folder`, which has the logs, is removed."""
    passed = is_complete
    for check in CHECKS:
        figure, wrongs = check(record)
        print(f"{'FAILED' if wrongs else 'ok':6}  {check.__name__.replace('_', ' ')}: {figure}")
        for wrong in wrongs[:_SHOWN]:
            print(f"E         {wrong}")
        if len(wrongs) > _SHOWN:
            print(f"E         and {len(wrongs) - _SHOWN} more")
        passed &= not wrongs
    if passed:
        shutil.rmtree(folder)
    else:
        (folder / "record.pickle").write_bytes(pickle.dumps(record))
        print(f"The soak failed. The logs and the record are in {folder}.")
    return passed
