"""What the overloads assume. `make lint` checks what they infer, in typed_usage.py."""

import inspect

import pytest

import flash_attn_func as fa
from flash_attn_func.distributed import sequence_parallel_attn_func

FUNCTIONS = [getattr(fa, name) for name in fa.__all__ if name.startswith("flash_attn_")]


@pytest.mark.parametrize("function", [*FUNCTIONS, sequence_parallel_attn_func])
def test_each_flag_is_known_is_off_by_default_and_follows_the_window(function):
    parameters = inspect.signature(function).parameters
    names = list(parameters)
    flags = {name for name in names if name.startswith("return_")}
    assert flags in ({"return_attn_probs", "return_lse"}, {"return_softmax_lse"})
    assert flags <= set(names[names.index("window_size") :])
    assert all(parameters[flag].default is False for flag in flags)
