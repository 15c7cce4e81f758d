"""The GPU tests pass on a machine that lacks a package which only other tests need."""

import time

from benchmarks.gpu_check.suite import run_tests

A_GPU_TEST = "import pytest\n@pytest.mark.gpu\ndef test_it(): pass"


def test_a_file_that_needs_an_absent_package_is_named_and_left_out(tmp_path):
    (tmp_path / "test_plain.py").write_text(A_GPU_TEST)
    (tmp_path / "test_peer.py").write_text("import an_absent_package")
    result = run_tests(tmp_path / "log", 2, 600, time.monotonic() + 600, [str(tmp_path)])
    assert result == {
        "status": "ok",
        "detail": "1 passed and 0 failed; see log\nLeft out: test_peer.py needs an_absent_package",
    }
