"""Where the releases' stored runs are, and how to get their code out of git."""

import subprocess

import pytest
from launch import ROOT

RELEASED = ROOT / "tests" / "released"
COMMITS = {"0.2": "41dc9a2f4e113e29ce02de1a9dfe38d8a4ba7de9", "0.3": "de3440d54035f7a0e851af9967fa37ef35930473"}
LAST_RELEASE = "0.3"


def copy_from_git(release, paths, folder):
    """Write these files or folders of a release into `folder`, each under its own path."""
    archive = subprocess.run(["git", "archive", COMMITS[release], *paths], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the project's git history")
    subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
