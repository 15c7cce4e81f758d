"""What the worker processes run. Nothing here may import triton before they are set up."""

import dataclasses
import importlib
import os
import traceback
import warnings
from contextlib import nullcontext

import torch

from ... import conftest  # noqa: F401 - loads the Hypothesis profile, and trims overheads


def run_test(module, name, arguments):
    """The test's traceback, or None if it passes."""
    from .guards import guard_zones

    torch.manual_seed(0)
    try:
        with guard_zones() if "device" in arguments else nullcontext():
            getattr(importlib.import_module(module), name)(**arguments)
    except BaseException:  # pytest's own failures are not Exceptions, and cannot be pickled
        return traceback.format_exc()
    return None


def start_compiler():
    os.environ.pop("TRITON_INTERPRET", None)
    torch.set_num_threads(1)


def start_executor():
    start_compiler()
    from .execution import compile_for_ttsem

    compile_for_ttsem()


def start_interpreter():
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)
    # NumPy warns of inf - inf and the like in lanes that the kernels discard.
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton")
    _truncate_tf32_operands()
    _speed_up_interpreter()


def _truncate_tf32_operands():
    """As a tensor core does. The interpreter would multiply them in full."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    create_dot = InterpreterBuilder.create_dot

    def truncated(x):
        return TensorHandle((x.data.view("int32") & -(2**13)).view("float32"), x.dtype)

    def dot(builder, a, b, total, precision, *others):
        if precision.name == "TF32":
            a, b = truncated(a), truncated(b)
        return create_dot(builder, a, b, total, precision, *others)

    InterpreterBuilder.create_dot = dot


def _speed_up_interpreter():
    """Spares the interpreter set-up that it repeats, and checks that it ignores. Every operation
    still goes through Triton's own front end."""
    import triton.language as tl
    from triton.runtime import interpreter

    builder, to_numpy, dtypes = interpreter.interpreter_builder, interpreter._get_np_dtype, {}
    # These checks are computed for every integer operation, and read only in debug mode.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    def numpy_dtype(dtype):
        if dtype.name not in dtypes:
            dtypes[dtype.name] = to_numpy(dtype)
        return dtypes[dtype.name]

    def call_helper(self, *arguments, **named):
        # Triton patches its whole language on each such call, where the first would do.
        if not hasattr(self, "prepared"):
            self.prepared = self.rewrite()
            interpreter._patch_lang(self.fn)
        # Triton 3.6 calls int() on an array of one element, which NumPy 2.4 refuses.
        tl.tensor.__index__ = lambda scalar: scalar.handle.data.item()
        return self.prepared(*arguments, **named)

    interpreter._get_np_dtype = numpy_dtype
    interpreter.InterpretedFunction.__call__ = call_helper
