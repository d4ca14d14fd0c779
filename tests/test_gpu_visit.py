"""The script behind `.ci/gpu`: it goes on after a failure, keeps to its time, and reports."""

import os
import sys
import time
from argparse import Namespace

import pytest
from launch import ROOT, run


@pytest.fixture
def visit(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import gpu_visit

    return gpu_visit


def test_a_command_that_overstays_is_ended_and_its_output_kept(visit):
    code = "import os, time; os.write(1, b'so far'); time.sleep(600)"
    result = visit.run("slow", [sys.executable, "-S", "-c", code], time.monotonic() + 2)
    assert result.outcome == visit.LATE and "so far" in result.output
    assert visit.run("never", ["no-such-program"], 0).outcome == visit.LATE


def test_every_test_is_reported_whether_it_passes_fails_or_is_never_reached(visit, tmp_path, monkeypatch):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_gpu.py").write_text(
        "import os, pytest\n"
        "def test_wrong(): assert 6 * 7 == 41\n"
        "def test_right(): pass\n"
        "def test_missing(): pytest.skip('needs two')\n"
        "def test_crashing(): os._exit(1)\n"
    )
    monkeypatch.setattr(visit, "ROOT", tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    results = visit.updates(Namespace(workers=3, tests=""), tmp_path, time.monotonic() + 300)
    assert {one.name for one in results if one.outcome == visit.FAILED} == {"test_wrong", "test_crashing"}
    results = visit.updates(Namespace(workers=1, tests="not crashing"), tmp_path, time.monotonic() + 300)
    report = "\n".join(visit.described(results, with_all_output=False))
    assert "1 FAILED, 1 skipped, 1 passed" in report and "needs two" in report and "== 41" in report


@pytest.mark.slow
def test_a_visit_without_time_still_reports_each_part_and_fails(tmp_path):
    env = os.environ | {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}
    run([ROOT / ".ci/gpu", "--device=cpu", "--minutes=0", f"--report={tmp_path}/report.md"], succeeds=False, env=env)
    report = (tmp_path / "report.md").read_text()
    assert report.count("\n## ") == 3 and "out of time: `torchrun recipes/minimal_lm.py`" in report
    assert "FAILED" not in report
