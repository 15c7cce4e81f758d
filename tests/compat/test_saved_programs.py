"""Programs that earlier releases saved with torch.export still load, run and differentiate."""

from functools import partial

import pytest
import torch
from torch import func
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import flash_attn_func as fa

from .saved_programs.programs import FOLDER, PROGRAMS, inputs


def loaded(name, release):
    """torch's own file format changed in 2.8, so each side of that has its files."""
    torch_release = "2.13.0" if torch.__version__ >= "2.8" else "2.6.0"
    return torch.export.load(FOLDER / f"{name}-{release}-torch-{torch_release}.pt2").module()


def derivatives(function, tensors):
    def loss(*tensors):
        torch.manual_seed(0)
        result = function(*tensors)
        return (result[0] if isinstance(result, tuple) else result).sin().sum()

    leaves = [x.clone().requires_grad_() for x in tensors]
    value = loss(*leaves)
    curvature = func.jvp(func.grad(loss, argnums=(0, 1)), tensors, tensors)[1]
    return value, torch.autograd.grad(value, leaves), curvature


@pytest.mark.parametrize(
    ("release", "function"), [(release, f) for release, saved in PROGRAMS.items() for f in saved]
)
def test_a_saved_program(release, function):
    program, tensors = loaded(function.__name__, release), inputs()
    plain = partial(function, fa.reference)
    if function.__name__ == "dropout":
        torch.manual_seed(0)
        plain = partial(plain, dropout_mask=~program(*tensors)[1].signbit())
    assert_close(derivatives(program, tensors), derivatives(plain, tensors))


@pytest.mark.parametrize("name", ["dense", "derivatives", "mapped", "paged"])
@pytest.mark.parametrize("way", ["inference", "compile", "export", "flop counter"])
def test_the_oldest_operators_serve_every_tracer(name, way):
    program, tensors = loaded(name, "0.1.0"), inputs()
    expected = program(*tensors)
    if way == "inference":
        with torch.inference_mode():
            assert_close(program(*tensors), expected)
    elif way == "compile":
        assert_close(torch.compile(program, backend="aot_eager")(*tensors), expected)
    elif way == "export":
        again = torch.export.export(program, tensors, strict=False).run_decompositions({})
        assert_close(again.module()(*tensors), expected)
    else:
        with FlopCounterMode(display=False) as counter:
            assert_close(program(*tensors), expected)
        assert counter.get_flop_counts()["Global"][torch.ops.flash_attn_func.any_pass] > 0
