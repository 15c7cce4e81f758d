"""The C++ compiler, and the command that builds one variant of the kernel."""

from __future__ import annotations

import os
import platform
import shlex
import shutil
import subprocess
import sys
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).with_name("csrc")
FLAGS_VARIABLE = "FLASH_ATTN_FUNC_CXXFLAGS"
_PATIENCE_SECONDS = 300
_LONG_PROGRAM_LINES = 1000
# Never -ffast-math: it drops the handling of NaN, and changes subnormals for the whole process.
_FLAGS = (
    *("-std=c++17", "-O2", "-ffp-contract=fast", "-fno-math-errno"),
    *("-shared", "-fPIC", "-fvisibility=hidden", "-fno-rtti", "-Wno-psabi"),
)


class Unavailable(Exception):
    """Why a kernel cannot be had, as a clause that follows "declines, as"."""


class Variant(NamedTuple):
    """What one build of the kernel computes. Half types can use the float builds."""

    real: str  # "float" or "double"; or "bfloat16", for products in that type and all else in float
    terms: int  # of each jet
    pullback: bool
    program: str | None = None  # generated source, to build in place of the kernel that calls it

    @property
    def is_long(self) -> bool:
        """Fully optimised, such a program would take up to a minute to build."""
        return self.program is not None and self.program.count("\n") > _LONG_PROGRAM_LINES

    def __str__(self) -> str:
        name = f"{self.real}-{'pullback' if self.pullback else 'pushforward'}-{self.terms}"
        return name if self.program is None else f"program-{name}"


VARIANTS, BFLOAT16_VARIANTS = (
    tuple(Variant(*choice) for choice in product(reals, (1, 2, 4), (False, True)))
    for reals in (("float", "double"), ("bfloat16",))
)


def find_compiler() -> list[str]:
    """The start of its command line. $CXX may have arguments, as in `ccache g++`."""
    chosen = _words("CXX")
    for name in chosen[:1] or ("g++", "clang++", "c++"):
        path = shutil.which(name)
        if path is not None:
            return [path, *chosen[1:]]
    if chosen:
        raise Unavailable(f"the compiler in CXX, {chosen[0]!r}, was not found")
    raise Unavailable("no C++ compiler was found: install g++ or clang++, or name one in CXX")


def describe_compiler(compiler: list[str]) -> str:
    """Changes when the compiler does, without the cost of starting it."""
    files = [os.stat(path) for path in map(shutil.which, compiler) if path is not None]
    return repr((compiler, [(file.st_size, int(file.st_mtime)) for file in files]))


@cache
def describe_machine() -> str:
    """Machines with the same description can run each other's builds."""
    features = ""
    try:
        if sys.platform == "darwin":
            query = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            features = subprocess.check_output(query, text=True)
        else:
            with open("/proc/cpuinfo", encoding="utf-8") as lines:
                features = next((x for x in lines if x.startswith(("flags", "Features"))), "")
    except (OSError, subprocess.SubprocessError):
        pass
    if not features:
        raise Unavailable(f"it cannot tell this processor's features on {platform.platform()}")
    return repr((sys.platform, platform.machine(), platform.libc_ver(), features))


def has_amx() -> bool:
    return "amx_bf16" in describe_machine()


@cache
def has_bfloat16_dot_products() -> bool:
    """Processors with AMX have them too, but are not known to gain by them."""
    try:
        features = describe_machine().replace("\\n", " ").split()
    except Unavailable:
        return False
    return ("avx512_bf16" in features or "bf16" in features) and not has_amx()


def _arithmetic(variant: Variant) -> list[str]:
    if variant.real != "bfloat16":
        return [f"-DVARIANT_REAL={variant.real}"]
    couples = ["-DVARIANT_REAL=float", "-DVARIANT_COUPLES"]
    if not has_bfloat16_dot_products():
        return [*couples, "-DPORTABLE_COUPLES"]
    return [*couples, "-march=armv8.2-a+bf16"] if platform.machine() == "aarch64" else couples


def flags(variant: Variant) -> list[str]:
    return [
        *_FLAGS,
        *(["-march=native"] if platform.machine() == "x86_64" else []),
        *_arithmetic(variant),
        f"-DVARIANT_TERMS={variant.terms}",
        f"-DVARIANT_PULLBACK={int(variant.pullback)}",
        # Every pass, and the bounds, must round a mask's arithmetic alike.
        *([] if variant.program is None else ["-ffp-contract=off"]),
        *(["-O1", "-DLONG_PROGRAM"] if variant.is_long else []),
        *_words(FLAGS_VARIABLE),
    ]


def compile_to(target: Path, compiler: list[str], variant: Variant) -> None:
    source = SOURCES / "kernel.cpp"
    if variant.program is not None:
        source = target.with_name("program.cpp")
        source.write_text(variant.program, encoding="utf-8")
    command = [*compiler, *flags(variant), f"-I{SOURCES}", str(source), "-o", str(target)]
    try:
        result = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_PATIENCE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise Unavailable(f"{compiler[0]} did not finish in {_PATIENCE_SECONDS} s") from None
    except OSError as error:
        raise Unavailable(f"{compiler[0]} did not start: {error}") from None
    if result.returncode or not target.exists():
        lines = result.stdout.strip().splitlines() or [f"exit status {result.returncode}"]
        first_error = next((line for line in lines if "error" in line), lines[-1])
        raise Unavailable(f"its build with {compiler[0]} failed: {first_error}")


def _words(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise Unavailable(f"{variable}={os.environ[variable]!r} is malformed: {error}") from None
