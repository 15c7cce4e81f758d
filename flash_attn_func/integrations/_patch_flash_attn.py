"""`patch_flash_attn`: points flash-attn's functions at ours, or stands in for the package."""

from __future__ import annotations

import importlib
import inspect
import re
import sys
import threading
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .. import bert_padding, cute, flash_attn_3_interface, flash_attn_interface
from .._interface.scalars import as_bool
from ..layers import rotary
from ._installed_cute import in_place_of
from ._stand_ins import StandIns

Undo = Callable[[], None]
Pairs = list[tuple[Any, Any]]

_VERSION = "2.8.3"  # the flash-attn whose signatures ours have
_OUR_MODULES = {
    "flash_attn.flash_attn_interface": flash_attn_interface,
    "flash_attn.bert_padding": bert_padding,
    "flash_attn.layers.rotary": rotary,
}
_CUTE = "flash_attn.cute.interface"
_FA3_PACKAGES = ("flash_attn_interface", "flash_attn_3")
# The others are for inference, where a FlashAttention-3 that works has nothing to gain from us.
_FA3_DIFFERENTIABLE = ("flash_attn_func", "flash_attn_qkvpacked_func", "flash_attn_varlen_func")

_lock = threading.Lock()
_in_place: dict[Callable[[], Undo], Undo] = {}  # each patch, and what takes it back


class FlashAttnPatch:
    """What `patch_flash_attn` returns. A `with` block restores the state from before that call."""

    def __init__(self, added: list[Callable[[], Undo]]) -> None:
        self._added = added

    def remove(self) -> None:
        """Give flash-attn its own functions back, and drop any stand-in. Safe to repeat."""
        _take_back([_patch_fa2, _patch_fa3, _patch_fa4])

    def __enter__(self) -> FlashAttnPatch:
        return self

    def __exit__(self, *exception: object) -> None:
        _take_back(self._added)


def patch_flash_attn(
    *, flash_attn_3: bool | None = None, flash_attn_4: bool | None = None
) -> FlashAttnPatch:
    """Replace flash-attn's attention, padding and rotary functions with ours, process-wide.

    Call this before importing code that says `from flash_attn import ...`, since that code keeps
    whatever it got, even after the patch is removed. Calling it again changes nothing.

    - Where flash-attn works, its own modules, such as `MHA`, call ours too. Its CUDA kernels still
      do the work wherever they can, and its `_flash_attn_*` passes stay.
    - Where it is absent, `flash_attn` and its `flash_attn_interface`, `bert_padding` and
      `layers.rotary` import as stand-ins. Its other modules are missing.
    - Where its binary will not load, its other Python modules also load on top of the stand-ins.

    Code that uses flash-attn whenever it imports will therefore call ours, as flash-attn 2.8.3. The
    patch installs no package metadata, so without flash-attn, transformers'
    `is_flash_attn_2_available()` stays false, and a model that asks takes its other path.

    Where FlashAttention-3 works, only its three functions that have a backward pass are replaced.
    Before flash-attention 2.8.2 those always returned (out, lse), so such a release is left alone,
    with a warning.

    Where FlashAttention-4 works, its dense and varlen functions are replaced, and our kernels run
    in the place of its own. A call that only it can compute, as with a CuTe score function, still
    goes to it, with a warning.

    Args:
        flash_attn_3: By default, FlashAttention-3 is patched if it works, and otherwise stays
            missing. False leaves it alone. True also stands in for its `flash_attn_interface`, and
            for the package `flash_attn_3`. Many libraries prefer that module once it imports, so
            first check that they do not expect the older (out, lse), or drop dropout there.
        flash_attn_4: Likewise for FlashAttention-4. True also stands in for `flash_attn.cute` and
            its `interface`.

    Returns:
        An object whose `remove()` undoes the patch. As a `with` block, it restores the state that
        it found.

    Raises:
        RuntimeError: For a flash-attn before 2.1, where `causal` has another meaning.

    Example:
        >>> with patch_flash_attn():
        ...     from flash_attn import flash_attn_qkvpacked_func
        >>> out = flash_attn_qkvpacked_func(torch.randn(2, 16, 3, 4, 8), causal=True)
    """
    if flash_attn_3 is not None:
        flash_attn_3 = as_bool("flash_attn_3", flash_attn_3)
    if flash_attn_4 is not None:
        flash_attn_4 = as_bool("flash_attn_4", flash_attn_4)
    with _lock:
        if flash_attn_4 is not False:
            _imported(_CUTE)  # if it can be, before a stand-in that would forget it at the end
        added = _apply(_patch_fa2)
        if flash_attn_3 is None:
            flash_attn_3 = _imported("flash_attn_interface") is not None
        if flash_attn_3:
            added += _apply(_patch_fa3)
        if flash_attn_4 or (flash_attn_4 is None and _imported(_CUTE) is not None):
            added += _apply(_patch_fa4)
    return FlashAttnPatch(added)


def _apply(patch: Callable[[], Undo]) -> list[Callable[[], Undo]]:
    if patch in _in_place:
        return []
    _in_place[patch] = patch()
    return [patch]


def _take_back(patches: list[Callable[[], Undo]]) -> None:
    if _patch_fa2 in patches and _patch_fa4 not in patches:  # whose modules lie inside flash_attn
        patches = [*patches, _patch_fa4]
    with _lock:
        for patch in reversed(patches):
            if patch in _in_place:
                _in_place.pop(patch)()


def _patch_fa2() -> Undo:
    if _imported("flash_attn.flash_attn_interface") is None:
        return _stand_in_for_fa2().remove
    version = getattr(_imported("flash_attn"), "__version__", _VERSION)
    if version.startswith(("0.", "1.", "2.0.")):
        raise RuntimeError(
            f"patch_flash_attn() cannot replace flash-attn {version}, whose causal mask is aligned "
            "at the top left where ours is at the bottom right. Upgrade it to 2.1, or uninstall it"
        )
    pairs = []
    for name, ours in _OUR_MODULES.items():
        # None if it lacks Triton or einops, and then no other code can import it either.
        theirs = _imported(name)
        # Its RotaryEmbedding stays, and calls these functions.
        functions = [f for f in ours.__all__ if inspect.isfunction(getattr(ours, f))]
        pairs += [(getattr(theirs, f), getattr(ours, f)) for f in functions if hasattr(theirs, f)]
    return _replace(pairs, ("flash_attn",))


def _stand_in_for_fa2() -> StandIns:
    contents = {
        "flash_attn": _exports(flash_attn_interface) | {"__version__": _VERSION},
        "flash_attn.layers": {},
    }
    contents |= {name: _exports(ours) for name, ours in _OUR_MODULES.items()}
    passes = {name: f for name, f in vars(flash_attn_interface).items() if "_flash_attn_" in name}
    contents["flash_attn.flash_attn_interface"] |= passes
    return StandIns(contents)


def _patch_fa3() -> Undo:
    theirs, ours = _imported("flash_attn_interface"), flash_attn_3_interface
    if theirs is None:
        contents = {
            "flash_attn_interface": _exports(ours),
            "flash_attn_3": {},
            "flash_attn_3.flash_attn_interface": _exports(ours),
        }
        return StandIns(contents).remove
    pairs = [(getattr(theirs, name, None), getattr(ours, name)) for name in _FA3_DIFFERENTIABLE]
    if not all(_can_replace(old, new) for old, new in pairs) or _may_always_return_lse(theirs):
        warnings.warn(
            "patch_flash_attn() leaves flash_attn_interface as it is: its functions differ from "
            "those of flash-attention 2.8.2 and later. Pass flash_attn_3=False to silence this.",
            stacklevel=4,
        )
        pairs = []
    return _replace(pairs, _FA3_PACKAGES)


def _patch_fa4() -> Undo:
    theirs = _imported(_CUTE)
    if theirs is None:
        return StandIns({"flash_attn.cute": _exports(cute), _CUTE: _exports(cute)}).remove
    names = [name for name in cute.__all__ if inspect.isfunction(getattr(theirs, name, None))]
    pairs = [(getattr(theirs, name), in_place_of(theirs, name)) for name in names]
    return _replace(pairs, ("flash_attn",))


def _imported(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except Exception:  # a binary built for another torch fails in many ways
        return None


def _exports(module: ModuleType) -> dict[str, Any]:
    return {name: getattr(module, name) for name in module.__all__}


def _can_replace(theirs: Any, ours: Any) -> bool:
    if not inspect.isfunction(theirs):
        return False
    old, new = (list(inspect.signature(function).parameters) for function in (theirs, ours))
    return old == new[: len(old)]


def _may_always_return_lse(interface: ModuleType) -> bool:
    """FlashAttention-3 stopped returning (out, lse) with no change of signature or version."""
    if "return_attn_probs" in inspect.signature(interface.flash_attn_func).parameters:
        return False
    try:
        source = inspect.getsource(interface.FlashAttnFunc.forward)
    except (AttributeError, OSError, TypeError):
        return True
    return re.findall(r"^ *return\b.*", source, re.MULTILINE) != ["        return out"]


def _replace(pairs: Pairs, packages: tuple[str, ...]) -> Undo:
    _rebind(pairs, packages)
    return lambda: _rebind([(ours, theirs) for theirs, ours in pairs], packages)


def _rebind(pairs: Pairs, packages: tuple[str, ...]) -> None:
    """A package's modules import these functions from each other, so look in all of them."""
    replacements = {id(old): new for old, new in pairs}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in packages and module is not None:
            for attribute, value in list(vars(module).items()):
                if id(value) in replacements:
                    setattr(module, attribute, replacements[id(value)])
