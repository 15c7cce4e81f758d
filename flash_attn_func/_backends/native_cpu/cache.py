"""Built kernels on disk, which any number of processes and machines may share without a lock.

A file is named `<variant>-<recipe>-<compiler>-<checksum>.so`. It appears by an atomic rename, and
is loaded only if it matches its checksum, since loading a truncated library kills the process.
"""

from __future__ import annotations

import hashlib
import os
import stat
import tempfile
from pathlib import Path

from . import toolchain
from .toolchain import Unavailable, Variant

FOLDER_VARIABLE = "FLASH_ATTN_FUNC_CACHE_DIR"
_ADVICE = f"set {FOLDER_VARIABLE} to a folder of your own"


def folder() -> Path:
    chosen = os.environ.get(FOLDER_VARIABLE)
    root = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    path = os.path.expanduser(chosen or os.path.join(root, "flash_attn_func"))
    if path.startswith("~"):
        raise Unavailable(f"there is no home folder for its cache: {_ADVICE}")
    return Path(path).absolute()


def find(variant: Variant, compiler: list[str] | None) -> Path | None:
    """A sound build by this compiler. Where there is none, any compiler's will do."""
    try:
        _check_is_private(folder())
        maker = "*" if compiler is None else _digest(toolchain.describe_compiler(compiler))
        candidates = sorted(folder().glob(f"{variant}-{_recipe(variant)}-{maker}-*.so"))
    except OSError:
        return None
    return next(filter(_is_sound, candidates), None)


def prepare_folder() -> None:
    """Make sure that `build` could write."""
    try:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        _check_is_private(folder())
        tempfile.TemporaryFile(dir=folder()).close()
    except OSError as error:
        raise _unwritable(error) from None


def build(variant: Variant, compiler: list[str]) -> Path:
    prefix = f"{variant}-{_recipe(variant)}-{_digest(toolchain.describe_compiler(compiler))}"
    try:
        with tempfile.TemporaryDirectory(prefix="building-", dir=folder()) as private:
            draft = Path(private, "kernel.so")
            toolchain.compile_to(draft, compiler, variant)
            draft.chmod(0o755)
            return draft.replace(folder() / f"{prefix}-{_digest(draft.read_bytes())}.so")
    except OSError as error:
        raise _unwritable(error) from None


def _unwritable(error: OSError) -> Unavailable:
    return Unavailable(f"its cache, {folder()}, cannot be written ({error.strerror}): {_ADVICE}")


def _check_is_private(path: Path) -> None:
    """Whoever can write there could run code as this user."""
    status = path.stat()
    # Many systems give each user a group of their own, and make new folders writable by it.
    others = stat.S_IWOTH | (0 if status.st_gid == os.geteuid() else stat.S_IWGRP)
    if status.st_uid not in (0, os.geteuid()) or status.st_mode & others:
        raise Unavailable(f"other users can write to its cache, {path}: {_ADVICE}")


def _is_sound(path: Path) -> bool:
    try:
        return path.stem.endswith(_digest(path.read_bytes()))
    except OSError:
        return False


def _recipe(variant: Variant) -> str:
    files = [path for path in toolchain.SOURCES.iterdir() if path.suffix in (".h", ".cpp")]
    sources = [path.read_text(encoding="utf-8") for path in sorted(files)]
    sources.append(variant.program or "")
    return _digest("\0".join([*sources, *toolchain.flags(variant), toolchain.describe_machine()]))


def _digest(content: str | bytes) -> str:
    data = os.fsencode(content) if isinstance(content, str) else content
    return hashlib.sha256(data).hexdigest()[:16]
