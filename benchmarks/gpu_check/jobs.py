"""What a worker does. Each function returns the fields of one result."""

import importlib.util
import os
import time
import warnings
from contextlib import contextmanager

import torch

import flash_attn_func as fa
from flash_attn_func._backends.probe import verdicts
from flash_attn_func._diagnostics import measure
from flash_attn_func._diagnostics.info import info

from .. import timing
from ..triton_unfused import unfused
from . import timed
from .cases import calls
from .programs import MODELS, PROGRAMS

AUTOMATIC = "automatic"
ROUNDS = 9


def _set_probe(is_on):
    os.environ[verdicts.VARIABLE] = str(int(is_on))


@contextmanager
def _matmul_precision(allows_tf32):
    torch.set_float32_matmul_precision("high" if allows_tf32 else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def use_device(device):
    used = torch.ones((), device=device).add(1).device
    memory = {"free_bytes": torch.cuda.mem_get_info(used)[0]} if used.type == "cuda" else {}
    return {"status": "ok", **memory}


def describe(device):
    _set_probe(False)
    return {"status": "ok", "text": info([torch.zeros((), device=device).device])}


def compare(device, backend, case, kind):
    """One pass against the float64 reference. A forced back end is measured without the probe,
    which would hide its faults, and then the probe gives its own verdict."""
    call, forced = calls()[case].to(torch.device(device)), None if backend == AUTOMATIC else backend
    with _matmul_precision(call.allows_tf32):
        return _compare(call, forced, kind, torch.device(device))


def compare_program(device, name, kind):
    if name in MODELS and importlib.util.find_spec("transformers") is None:
        return {"status": "declined", "warnings": ["No model ran, as transformers is missing."]}
    _set_probe(True)
    with _matmul_precision(allows_tf32=False):
        return _judged(lambda: PROGRAMS[name](device, kind))


def _judged(error_ratio):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ratio = error_ratio()
    result = {"status": "ok" if ratio <= 1 else "MISMATCH", "error": min(ratio, 1e30)}
    return result | {"warnings": sorted({str(warning.message) for warning in caught})}


def _compare(call, forced, kind, device):
    _set_probe(forced is None)
    if forced is not None and (reason := measure.why_not_served(call, forced, kind)):
        return {"status": "declined", "detail": reason}
    result = _judged(lambda: _worst_error(measure.Yardstick(call, kind, device), forced))
    if forced is None:
        explained = measure.explained(call, None).passes
        return result | ({"served_by": explained[kind].backend} if kind in explained else {})
    if forced == "tiled":
        return result
    result |= _probed(call, forced, kind)
    is_false_alarm = result["status"] == "ok" and "detail" in result
    return result | {"status": "PROBE FAILED"} if is_false_alarm else result


def _worst_error(yardstick, forced):
    """Under `jvp` Triton fuses two passes, which other transforms get separately."""
    ratio = yardstick.error_ratio(forced)
    if forced != "triton" or yardstick.kind not in ("tangent", "curvature"):
        return ratio
    with unfused():
        return max(ratio, yardstick.error_ratio(forced))


def _probed(call, backend, kind):
    """The kernels are compiled by now, so the time is about that of any probe which was due."""
    _set_probe(True)
    start = time.perf_counter()
    try:
        with fa.use_backend(backend):
            measure.PASSES[kind](call.function(fa), tuple(call.variables.values()))
    except RuntimeError as error:
        if "probe" not in str(error):
            raise
        return {"detail": str(error)}
    return {"probe_seconds": time.perf_counter() - start}


def time_target(device, name):
    _set_probe(True)
    row = next(row for row in timed.rows() if row.name == name)
    try:
        times = timing.run_row(row, torch.device(device).type, torch.bfloat16, ROUNDS)
    except SystemExit as disagreement:
        return {"status": "MISMATCH", "detail": str(disagreement)}
    return {"status": "ok", "timing": times, "warnings": list(verdicts.failures.values())}
