import os
import re
import subprocess
import sys

from tests.support.tools import ROOT

from .ranks import CALL_TIMEOUT, LOOPBACK


def test_example_runs_under_torchrun():
    launcher = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    example = "--local-addr 127.0.0.1 examples/sequence_parallel.py --tokens-per-rank 32"
    command = [sys.executable, "-m", "torch.distributed.run", *launcher.split(), *example.split()]
    environment = os.environ | LOOPBACK
    environment |= {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            printed, _ = process.communicate(timeout=CALL_TIMEOUT)
        finally:
            process.terminate()  # unlike a kill, this lets torchrun end its ranks
    assert process.returncode == 0
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses[-1] < losses[0]
    assert float(re.findall(r"error (\S+)", printed)[0]) < 1e-5
