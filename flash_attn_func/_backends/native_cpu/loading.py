"""The kernels that a process has loaded, each built on first use, and why others cannot be."""

from __future__ import annotations

import ctypes
import logging
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import cast

from . import cache, toolchain
from .toolchain import Unavailable, Variant

SWITCH_VARIABLE = "FLASH_ATTN_FUNC_NATIVE_CPU"
_MOST_PROGRAMS = 256  # that stay loaded; another is loaded again from the cache
Kernel = Callable[[bytes, bytes], int]

_log = logging.getLogger("flash_attn_func")


def is_switched_off() -> bool:
    return os.environ.get(SWITCH_VARIABLE, "").lower() in ("0", "false", "no", "off")


class Kernels:
    """Holds no lock, which a fork could leave shut: threads that race each build, as ranks do."""

    def __init__(self) -> None:
        self._loaded: dict[Variant, Kernel] = {}
        self._obstacles: dict[Variant, str] = {}
        self._failed_build: str | None = None  # the next would fail too, as slowly
        self._has_built = False

    def get(self, variant: Variant) -> Kernel:
        if (kernel := self._loaded.get(variant)) is not None:
            return kernel
        if variant not in self._obstacles:
            try:
                path = _find(variant)
                kernel = self._build(variant) if path is None else _load(path, variant)
                self._forget_old_programs()
                return self._loaded.setdefault(variant, kernel)
            except Unavailable as error:
                self._obstacles[variant] = str(error)
        raise Unavailable(self._obstacles[variant])

    def obstacle(self, variant: Variant) -> str | None:
        """Why `get` would fail. One kernel that works vouches for the compiler, so asking about
        every variant builds one at most."""
        if is_switched_off():
            return f"{SWITCH_VARIABLE}={os.environ[SWITCH_VARIABLE]} turns it off"
        if variant in self._loaded:
            return None
        try:
            if self._loaded and variant not in self._obstacles and _find(variant) is None:
                self._prepare_to_build()
            else:
                self.get(variant)
        except Unavailable as error:
            return self._obstacles.setdefault(variant, str(error))
        return None

    def _forget_old_programs(self) -> None:
        programs = [variant for variant in list(self._loaded) if variant.program is not None]
        for variant in programs[: max(0, len(programs) + 1 - _MOST_PROGRAMS)]:
            self._loaded.pop(variant, None)

    def _prepare_to_build(self) -> list[str]:
        if self._failed_build is not None:
            raise Unavailable(self._failed_build)
        compiler = toolchain.find_compiler()
        cache.prepare_folder()
        return compiler

    def _build(self, variant: Variant) -> Kernel:
        compiler = self._prepare_to_build()
        if not self._has_built or variant.is_long:
            self._has_built = True
            _log.warning(
                "flash_attn_func: compiling CPU kernels into %s, once, a few seconds each",
                cache.folder(),
            )
        try:
            return _load(cache.build(variant, compiler), variant)
        except Unavailable as error:
            if variant.program is not None:  # which says nothing of other programs
                _log.warning("flash_attn_func: 'native_cpu' declines a function, as %s", error)
                raise
            if variant.real != "bfloat16":  # nor does that say anything of the float builds
                self._failed_build = str(error)
            raise


def _find(variant: Variant) -> Path | None:
    if os.name != "posix":
        raise Unavailable("it needs Linux or macOS")
    try:
        compiler = toolchain.find_compiler()
    except Unavailable:
        compiler = None
    return cache.find(variant, compiler)


def _load(path: Path, variant: Variant) -> Kernel:
    """A program's entry point is only for the kernel to call. Its library is unloaded once nothing
    holds that, so never during a call."""
    name = "attend" if variant.program is None else "make_program"
    try:
        library = ctypes.CDLL(str(path))
        kernel = library[name]  # releases the GIL while it runs
    except (OSError, AttributeError) as error:
        raise Unavailable(f"its kernel does not load: {error}") from None
    kernel.argtypes, kernel.restype = [ctypes.c_char_p, ctypes.c_char_p], ctypes.c_int32
    if variant.program is not None:
        handle = ctypes.c_void_p(library._handle)
        weakref.finalize(library, ctypes.CDLL(None).dlclose, handle).atexit = False
    return cast(Kernel, kernel)
