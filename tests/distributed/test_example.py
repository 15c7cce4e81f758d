import os
import re
import subprocess
import sys

from tests.support.tools import ROOT

from .helpers import FSDP2_ON_CPU
from .ranks import CALL_TIMEOUT, LOOPBACK

# A group that outlives its destruction keeps threads that can abort the process as it exits.
_RUN_AND_WATCH_THE_GROUP = """
import runpy, weakref
import torch.distributed as dist

def destroy(destroy=dist.destroy_process_group):
    group = weakref.ref(dist.group.WORLD)
    destroy()
    print("group freed" if group() is None else "group held")

dist.destroy_process_group = destroy
runpy.run_path("examples/sequence_parallel.py", run_name="__main__")
"""


def check_under_torchrun(script):
    launcher = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    example = "--local-addr", "127.0.0.1", str(script), "--tokens-per-rank", "32"
    command = [sys.executable, "-m", "torch.distributed.run", *launcher.split(), *example]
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
    return printed


def test_ddp_and_an_hvp(tmp_path):
    script = tmp_path / "watch.py"
    script.write_text(_RUN_AND_WATCH_THE_GROUP)
    assert check_under_torchrun(script).count("group freed") == 2


@FSDP2_ON_CPU
def test_meanflow_with_fsdp2():
    check_under_torchrun("examples/meanflow_fsdp.py")
