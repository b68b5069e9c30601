import subprocess

from tests.support.helm import PROJECT


def test_actionlint_finds_no_fault_in_the_workflow_or_its_scripts():
    workflows = list((PROJECT / ".github/workflows").iterdir())
    found = subprocess.run(["actionlint", *workflows], cwd=PROJECT, capture_output=True, text=True)
    assert workflows
    assert (found.returncode, found.stdout) == (0, "")
