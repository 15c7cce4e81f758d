"""Makes the CPU stand in for a GPU, so that the vendor back ends run over simulated kernels."""

import importlib
import importlib.util
import sys
import warnings
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend
from torch.utils._pytree import tree_map_only

from flash_attn_func._backends import registry
from flash_attn_func._backends.vendor import aten_flash, devices, flash_attn_2, flash_attn_3, rocm

from . import (
    aotriton_kernels,
    aten_efficient_kernels,
    aten_flash_kernels,
    cudnn_kernels,
    flash_attn_3_kernels,
    flash_kernels,
)
from .arithmetic import require
from .flash_kernels import launches
from .replacement_kernels import EARLY_FA4, FA3

VENDORS = ("flash_attn_2", "aten_flash", "aten_efficient")  # those that any recent GPU would choose
PACKING_VENDORS = ("flash_attn_3", *VENDORS)
ALL_VENDORS = ("flash_attn_3", "aten_cudnn", *VENDORS)

_flash_attn_modules = {}  # imported once, since that registers operators


def _take_flash_attn_modules():
    names = [name for name in sys.modules if name.partition(".")[0] == "flash_attn"]
    return {name: sys.modules.pop(name) for name in names}


@cache
def _has_flash_attn_binary():
    flash_attn_2.unavailable.cache_clear()
    return flash_attn_2.unavailable() is None


@cache
def _register_cpu_kernels(interface):
    for name in ("forward", "varlen_forward", "backward", "varlen_backward"):
        operator = getattr(interface, f"_flash_attn_{name}")
        operator.register_kernel("cpu")(operator._init_fn)


@contextmanager
def _flash_attn_over_stand_in():
    """flash-attn's own Python package. Without its binary, it is importable only in here."""
    with ExitStack() as stack:
        if not _has_flash_attn_binary():
            sys.modules.update(_flash_attn_modules, flash_attn_2_cuda=flash_kernels)
            stack.callback(sys.modules.pop, "flash_attn_2_cuda")
            stack.callback(lambda: _flash_attn_modules.update(_take_flash_attn_modules()))
        interface = importlib.import_module("flash_attn.flash_attn_interface")
        _register_cpu_kernels(interface)
        stack.enter_context(mock.patch.object(interface, "flash_attn_gpu", flash_kernels))
        yield


def efficient_backward_on_meta(*args, **keywords):
    """This meta kernel lacks the schema's `out`, which shifts its last argument into `scale`."""
    return torch.ops.aten._efficient_attention_backward.default(*args)


def _checked_against_meta(name, kernel):
    """The dispatcher has checked the arguments against the schema; this checks the results."""
    operator = getattr(torch.ops.aten, name).default
    if name == "_efficient_attention_backward":
        operator = efficient_backward_on_meta

    @wraps(kernel)
    def checked(*args, **keywords):
        results = kernel(*args, **keywords)
        expected = operator(*tree_map_only(torch.Tensor, lambda t: t.to("meta"), args), **keywords)
        has_meta_state = "cudnn" not in name and not devices.is_rocm(args[0].device)
        count = 3 if "backward" in name else 4 if has_meta_state else 2
        for actual, meta in zip(results[:count], expected, strict=False):
            require((actual.shape, actual.dtype) == (meta.shape, meta.dtype), f"{name} is off")
        return results

    return checked


def _register(kernels, **options):
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch announces each override
        for name, kernel in kernels.items():
            library.impl(name, _checked_against_meta(name, kernel), "CPU", **options)
    return library


def _forget():
    flash_attn_2.unavailable.cache_clear()
    flash_attn_3.unavailable.cache_clear()
    flash_attn_3.left_out.cache_clear()
    aten_flash._dropout_kernels.cache_clear()
    cudnn_kernels.backward_plans.clear()


@contextmanager
def _flash_attn_3_stand_in():
    """Its extension, and the record of its build, which reads `flash_attn_3_kernels.left_out`."""

    class Config:
        @property
        def CONFIG(self):
            parts = flash_attn_3_kernels.left_out
            return {"build_flags": {f"FLASHATTENTION_DISABLE_{part}": True for part in parts}}

    flash_attn_3.unavailable.cache_clear()
    flash_attn_3.unavailable()  # a real one must define its operators first
    flash_attn_3_kernels.register()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "flash_attn_3._C", flash_attn_3_kernels)
        patch.setitem(sys.modules, "flash_attn_config", Config())
        yield


@contextmanager
def cudnn_first():
    """torch's own order of kernels, as it sets it on an H100."""
    order, cudnn = torch._C._get_sdp_priority_order(), int(SDPBackend.CUDNN_ATTENTION)
    torch._C._set_sdp_priority_order(sorted(order, key=lambda kernel: kernel != cudnn))
    try:
        yield
    finally:
        torch._C._set_sdp_priority_order(order)


def _nvidia(capability):
    """The kernels and patches of a GPU."""
    kernels = {
        "_flash_attention_forward": aten_flash_kernels.forward,
        "_flash_attention_backward": aten_flash_kernels.backward,
        "_efficient_attention_forward": aten_efficient_kernels.forward,
        "_efficient_attention_backward": aten_efficient_kernels.backward,
        "_scaled_dot_product_cudnn_attention": cudnn_kernels.forward,
        "_scaled_dot_product_cudnn_attention_backward": cudnn_kernels.backward,
    }
    return kernels, (
        mock.patch.object(devices, "capability", return_value=capability),
        mock.patch("torch.backends.cuda.can_use_cudnn_attention", cudnn_kernels.can_use),
        mock.patch("torch.backends.cudnn.version", return_value=cudnn_kernels.VERSION),
    )


def _amd(aotriton):
    release = aotriton_kernels.RELEASES[aotriton]
    kernels = {
        "_flash_attention_forward": release.forward,
        "_flash_attention_backward": release.backward,
    }
    library = SimpleNamespace(name="AOTriton")
    return kernels, (
        mock.patch.object(devices, "is_rocm", return_value=True),
        mock.patch.object(rocm, "HAS_NATURAL_LSE", release.lse_unit == 1),
        mock.patch("torch.backends.cuda.can_use_flash_attention", aotriton_kernels.can_use),
        mock.patch(
            "torch.backends.cuda.preferred_rocm_fa_library", return_value=library, create=True
        ),
    )


@contextmanager
def simulated_gpu(*backends, capability=(9, 0), aotriton=None):
    """CPU tensors choose among `backends`, then "tiled". Yields the list of kernel launches.

    A release of `aotriton` makes it an AMD GPU.
    """
    with ExitStack() as stack:
        stack.callback(_forget)
        if "flash_attn_2" in backends:
            if importlib.util.find_spec("flash_attn") is None:
                pytest.skip("needs flash-attn's Python package")
            stack.enter_context(_flash_attn_over_stand_in())
        if "flash_attn_3" in backends:
            stack.enter_context(_flash_attn_3_stand_in())
        if "aten_cudnn" in backends:
            stack.enter_context(cudnn_first())
        _forget()
        kernels, patches = _nvidia(capability) if aotriton is None else _amd(aotriton)
        stack.callback(_register(kernels)._destroy)
        for patch in (
            *patches,
            mock.patch.dict(registry.AUTOMATIC, cpu=(*backends, "tiled")),
            mock.patch("torch.backends.cuda.is_flash_attention_available", return_value=True),
        ):
            stack.enter_context(patch)
        launches.clear()
        yield launches


@contextmanager
def activated(replacement):
    """Replace the flash operators through torch's own registry, as activating FA3 or FA4 does."""
    attention = torch.nn.attention
    if not hasattr(attention, "current_flash_attention_impl"):
        pytest.skip("this torch cannot replace its flash kernels")
    kernels = {
        "_flash_attention_forward": replacement.forward,
        "_flash_attention_backward": replacement.backward,
    }

    def activate():
        return mock.Mock(remove=_register(kernels, allow_override=True)._destroy)

    with (
        mock.patch.dict(attention._registry._FLASH_ATTENTION_IMPLS, {replacement.name: activate}),
        mock.patch.object(aten_flash, "FA4_HAS_WINDOWS", replacement is not EARLY_FA4),
    ):
        attention.activate_flash_attention_impl(replacement.name)
        try:
            yield
        finally:
            attention.restore_flash_attention_impl()


def fa3_active():
    return activated(FA3)
