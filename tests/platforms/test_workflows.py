import subprocess

from support import needs
from support.c_programs import ROOT


def test_the_github_workflows_satisfy_actionlint():
    workflows = list(ROOT.glob(".github/workflows/*.yml"))
    assert workflows
    subprocess.run([needs.program("actionlint"), *workflows], timeout=60, check=True)
