"""Building on first use, and what happens when that cannot work."""

import os
import shlex
import shutil
import warnings
from pathlib import Path

import pytest
import torch

import flash_attn_func as fa
from flash_attn_func.__main__ import main
from flash_attn_func._backends import native_cpu, selection
from flash_attn_func._backends.native_cpu import cache, prebuilding, toolchain
from flash_attn_func._backends.native_cpu.loading import SWITCH_VARIABLE, Kernels
from flash_attn_func._backends.native_cpu.toolchain import (
    BFLOAT16_VARIANTS,
    VARIANTS,
    has_bfloat16_dot_products,
)

from ...support.compare import gradients, tangents
from ...support.forking import run_forked
from ...support.tools import assert_like_reference, qkv

# A real compiler takes seconds. This one hands out real builds of the first two variants.
_COMPILER = """#!/bin/sh
echo >> {log}
for target; do :; done
case "$*" in *PULLBACK=1*) library={backward};; *) library={forward};; esac
{action}
"""
_COPY = 'cp "$library" "$target"'


class Machine:
    """An empty cache, a quick compiler, and a process that has loaded nothing."""

    def __init__(self, root, monkeypatch):
        self.folder, self.compiler, self._log = root / "cache", root / "c++", root / "log"
        self._monkeypatch, self._builds = monkeypatch, {}
        for name, variant in zip(("forward", "backward"), VARIANTS, strict=False):
            native_cpu.kernels.get(variant)
            self._builds[name] = shlex.quote(str(cache.find(variant, toolchain.find_compiler())))
        self._log.touch()
        self.install_compiler(_COPY)
        monkeypatch.setenv("CXX", str(self.compiler))
        monkeypatch.setenv(cache.FOLDER_VARIABLE, str(self.folder))
        self.restart()

    def install_compiler(self, action):
        self.compiler.write_text(_COMPILER.format(log=self._log, action=action, **self._builds))
        self.compiler.chmod(0o755)

    def restart(self):
        self._monkeypatch.setattr(native_cpu, "kernels", Kernels())
        self._monkeypatch.setattr(selection, "_warned", set())

    @property
    def compilations(self):
        return len(self._log.read_text())

    @property
    def files(self):
        return sorted(self.folder.iterdir())


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


def step(derivative=gradients):
    tensors = qkv(dtype=torch.float32)
    assert_like_reference(lambda m: derivative(lambda *t: (m.flash_attn_func(*t),), tensors))


def native_step():
    with fa.use_backend("native_cpu"):
        step()


def assert_falls_back(reason, capsys, warns=True):
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "flash_attn_func")
        step()
        step(tangents)
    notices = [str(x.message) for x in caught if "in its slower" in str(x.message)]
    assert [reason in notice for notice in notices] == [True] * warns
    explanation = fa.explain(*qkv(dtype=torch.float32))
    assert explanation.backend == "aten_cpu"
    assert all(reason in choice.declined["native_cpu"] for choice in explanation.passes.values())
    with pytest.raises(RuntimeError, match="'native_cpu' declines"):
        native_step()
    assert main(["info"]) == 0
    *_, line = (x for x in capsys.readouterr().out.splitlines() if x.startswith("  native_cpu"))
    assert "unusable" in line
    assert reason in line


def test_a_step_builds_its_two_kernels_once_with_one_notice(machine, caplog):
    for _ in range(2):
        native_step()
        machine.restart()
    assert machine.compilations == len(machine.files) == 2
    (notice,) = caplog.messages
    assert str(machine.folder) in notice
    assert machine.folder.stat().st_mode & 0o077 == 0


def test_explain_builds_one_kernel_at_most(machine):
    explanation = fa.explain(*qkv(dtype=torch.float32))
    assert {choice.backend for choice in explanation.passes.values()} == {"native_cpu"}
    assert machine.compilations == 1


@pytest.mark.parametrize("value", ["0", "off", "False"])
def test_turned_off(machine, monkeypatch, capsys, value):
    monkeypatch.setenv(SWITCH_VARIABLE, value)
    assert_falls_back(f"{SWITCH_VARIABLE}={value} turns it off", capsys, warns=False)
    assert not machine.folder.exists()


def test_no_compiler(machine, monkeypatch, capsys):
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", str(machine.folder))
    assert_falls_back("no C++ compiler was found", capsys)


@pytest.mark.parametrize(("value", "reason"), [("absent++", "'absent++'"), ("'g++", "malformed")])
def test_a_bad_choice_of_compiler(machine, monkeypatch, capsys, value, reason):
    monkeypatch.setenv("CXX", value)
    assert_falls_back(reason, capsys)


def test_kernels_built_ahead_need_no_compiler(machine):
    native_step()
    machine.compiler.unlink()
    machine.restart()
    native_step()
    assert fa.explain(*qkv(dtype=torch.float32)).passes["tangent"].backend == "tiled"
    with pytest.warns(UserWarning, match="tangent pass on cpu in its slower tiled engine"):
        step(tangents)


@pytest.mark.filterwarnings("error:flash_attn_func")
@pytest.mark.parametrize("backend", ["aten_cpu", "tiled"])
def test_a_forced_back_end_misses_no_compiler(machine, backend):
    machine.compiler.unlink()
    with fa.use_backend(backend):
        step()


@pytest.mark.filterwarnings("error:flash_attn_func")
def test_a_call_that_the_kernel_leaves_to_others_draws_no_warning(machine, monkeypatch):
    monkeypatch.setattr(native_cpu, "has_amx", lambda: True)
    tensors = qkv(dtype=torch.bfloat16)
    fa.flash_attn_func(*tensors)
    assert fa.explain(*tensors).backend == "aten_cpu"


@pytest.mark.parametrize(
    ("action", "reason"),
    [
        ('echo note; echo "x.h:1: error: no"; echo half > "$target"; exit 1', "x.h:1: error: no"),
        ("kill -9 $$", "exit status -9"),
        ("exit 0", "failed"),
    ],
)
def test_a_failed_build_is_tried_once_and_leaves_nothing(machine, capsys, action, reason):
    machine.install_compiler(action)
    assert_falls_back(reason, capsys)
    assert machine.compilations == 1
    assert not machine.files


def test_a_compiler_that_hangs(machine, monkeypatch, capsys):
    monkeypatch.setattr(toolchain, "_PATIENCE_SECONDS", 0.2)
    machine.install_compiler("exec sleep 60")
    assert_falls_back("did not finish", capsys)


def test_a_build_that_does_not_load(machine, capsys):
    machine.install_compiler('echo text > "$target"')
    assert_falls_back("does not load", capsys)
    assert machine.compilations == 1


def test_a_later_build_that_fails(machine):
    machine.install_compiler(f'case "$*" in *PULLBACK=1*) exit 1;; esac; {_COPY}')
    with pytest.warns(UserWarning, match="backward pass on cpu in its slower aten_cpu engine"):
        step()
    passes = fa.explain(*qkv(dtype=torch.float32)).passes
    assert (passes["forward"].backend, passes["backward"].backend) == ("native_cpu", "aten_cpu")


def test_an_unwritable_cache(machine, monkeypatch, capsys):
    """Permissions would not stop root, but a file in the way does."""
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(machine.compiler / "cache"))
    assert_falls_back("cannot be written", capsys)
    assert not machine.compilations


def test_a_cache_that_others_can_write_to_is_not_loaded(machine, capsys):
    native_step()
    machine.folder.chmod(0o777)
    machine.restart()
    assert_falls_back("other users can write", capsys)


def test_a_cache_that_another_user_owns_is_not_loaded(machine, monkeypatch, capsys):
    native_step()
    machine.restart()
    stat = Path.stat

    def as_anothers(path, **options):
        status = stat(path, **options)
        fields = (*status[:4], os.geteuid() + 1, *status[5:])
        return os.stat_result(fields) if path == machine.folder else status

    monkeypatch.setattr(Path, "stat", as_anothers)
    assert_falls_back("other users can write", capsys)


def corrupt(machine, damage):
    for path in machine.files:
        content = path.read_bytes()
        path.unlink()  # this process has the old file mapped
        path.write_bytes(damage(content))
    machine.restart()


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[: len(x) // 2], lambda x: x[:9000] + b"?" * 99 + x[9099:]]
)
def test_a_corrupt_kernel_is_built_again(machine, damage):
    native_step()
    corrupt(machine, damage)
    native_step()
    assert machine.compilations == 4


def test_a_corrupt_kernel_without_a_compiler(machine, capsys):
    native_step()
    corrupt(machine, lambda x: x[: len(x) // 2])
    machine.compiler.unlink()
    assert_falls_back("was not found", capsys)


@pytest.mark.parametrize("changed", ["source", "compiler", "flags", "processor"])
def test_what_a_build_depends_on(machine, monkeypatch, tmp_path, changed):
    native_step()
    if changed == "source":
        sources = shutil.copytree(toolchain.SOURCES, tmp_path / "sources")
        (sources / "softmax.h").write_text("// new")
        monkeypatch.setattr(toolchain, "SOURCES", sources)
    elif changed == "compiler":
        machine.install_compiler(f"{_COPY} # a later release")
    elif changed == "flags":
        monkeypatch.setenv(toolchain.FLAGS_VARIABLE, "-DNEW")
    else:
        monkeypatch.setattr(toolchain, "describe_machine", lambda: "another node")
    machine.restart()
    native_step()
    assert len(machine.files) == 4


def test_the_build_command(machine, capsys):
    assert main(["build"]) == main(["build"]) == 0
    assert (
        machine.compilations
        == len(machine.files)
        == len(VARIANTS + BFLOAT16_VARIANTS * has_bfloat16_dot_products())
    )
    assert str(machine.folder) in capsys.readouterr().out


def test_the_build_command_fails_with_the_reason(machine, capsys):
    machine.install_compiler("echo error: no; exit 1")
    assert main(["build"]) == 1
    assert "error: no" in capsys.readouterr().err


def test_the_build_command_does_without_the_bfloat16_kernels(machine, monkeypatch, capsys):
    monkeypatch.setattr(prebuilding, "has_bfloat16_dot_products", lambda: True)
    machine.install_compiler(f'case "$*" in *VARIANT_COUPLES*) exit 1;; esac; {_COPY}')
    assert main(["build"]) == 0
    assert len(machine.files) == len(VARIANTS)
    assert "bfloat16 calls will multiply in float32" in capsys.readouterr().out


_START = """
import os, signal, sys, threading, time, torch, flash_attn_func as fa
x = torch.randn(1, 9, 2, 8)

def attend():
    with fa.use_backend("native_cpu"):
        out = fa.flash_attn_func(x, x, x)
    return torch.allclose(out, fa.reference.flash_attn_func(x, x, x), atol=1e-5)

def fork():
    if child := os.fork():
        return child
    signal.alarm(60)
    os._exit(not attend())
"""
_RANKS = """
for rank in range(6):
    fork()
    time.sleep(0.15)
print(*(os.wait()[1] for _ in range(6)))
"""
_FORK_DURING_A_BUILD = """
builder = threading.Thread(target=attend)
builder.start()
while not os.path.getsize(sys.argv[1]):
    time.sleep(0.01)
child = fork()
builder.join()
print(os.waitpid(child, 0)[1], int(not attend()))
"""
_SLOW_COPY = f'head -c 5000 "$library" > "$target"; sleep 0.5; {_COPY}'


def test_ranks_that_start_together(machine):
    machine.install_compiler(_SLOW_COPY)
    assert run_forked("-c", _START + _RANKS).split() == ["0"] * 6
    assert len(machine.files) == 1


def test_a_worker_forked_during_a_build(machine, tmp_path):
    machine.install_compiler(_SLOW_COPY)
    assert run_forked("-c", _START + _FORK_DURING_A_BUILD, tmp_path / "log").split() == ["0", "0"]
    assert len(machine.files) == 1
