"""`patch_flash_attn` where flash-attn is absent or its binary will not load."""

import importlib
import importlib.util
import shutil
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

import pytest
import torch

import flash_attn_func as fa
from flash_attn_func import bert_padding, cute, flash_attn_3_interface, flash_attn_interface
from flash_attn_func._backends.vendor import flash_attn_2
from flash_attn_func.layers import rotary

from ..simulators import simulated_gpu
from ..support.tools import run_python

HERE = Path(__file__).parent
PACKAGES = ("flash_attn", "flash_attn_3", "flash_attn_interface")


def imported():
    return {n: module for n, module in sys.modules.items() if n.partition(".")[0] in PACKAGES}


@pytest.fixture
def broken(monkeypatch, tmp_path):
    """The real flash-attn, with a binary that was built for another torch."""
    (tmp_path / "flash_attn_2_cuda.py").write_text("raise ImportError('undefined symbol')")
    (tmp_path / "flash_attn_interface.py").write_text("raise OSError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in (*imported(), "flash_attn_2_cuda"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    flash_attn_2.unavailable.cache_clear()
    yield
    flash_attn_2.unavailable.cache_clear()


def test_a_model_file_loads_and_runs_without_flash_attn(tmp_path, monkeypatch):
    site = tmp_path / "site"
    site.mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith("flash_attn"):
            (site / entry.name).symlink_to(entry)
    model = shutil.copytree(HERE / "remote_model", tmp_path / "model")
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    script = (
        f"import sys; sys.path.append({str(site)!r}); import tests.integrations.without_flash_attn"
    )
    run_python("-S", "-c", script, model)


@pytest.mark.usefixtures("broken")
def test_names_resolve_to_ours():
    with fa.patch_flash_attn(flash_attn_3=True):
        import flash_attn.layers.rotary
        import flash_attn_interface as hopper
        from flash_attn.flash_attn_interface import _flash_attn_varlen_backward
        from flash_attn_3 import flash_attn_interface as in_package

        assert importlib.util.find_spec("flash_attn") is not None
    assert _flash_attn_varlen_backward is flash_attn_interface._flash_attn_varlen_backward
    for stand_in, ours in (
        (flash_attn, flash_attn_interface),
        (flash_attn.flash_attn_interface, flash_attn_interface),
        (flash_attn.bert_padding, bert_padding),
        (flash_attn.layers.rotary, rotary),
        (hopper, flash_attn_3_interface),
        (in_package, flash_attn_3_interface),
    ):
        assert all(getattr(stand_in, name) is getattr(ours, name) for name in ours.__all__)


@pytest.mark.usefixtures("broken")
def test_a_name_that_we_lack_is_missing_as_in_any_package():
    with fa.patch_flash_attn():
        import flash_attn

        assert importlib.util.find_spec("flash_attn.newer") is None
        with pytest.raises(ImportError, match="older"):
            from flash_attn import older  # noqa: F401
        with pytest.raises(AttributeError, match=r"does not provide flash_attn\.older\. "):
            flash_attn.older  # noqa: B018


@pytest.mark.usefixtures("broken")
def test_the_rest_of_the_package_runs_on_ours_and_leaves_no_trace():
    fa.patch_flash_attn().remove()
    before = imported(), list(sys.meta_path)
    assert "flash_attn" not in before[0]
    with fa.patch_flash_attn():
        from flash_attn.modules.mha import MHA

        with fa.patch_flash_attn():
            assert "flash_attn" in sys.modules
        assert "flash_attn" in sys.modules
    assert (imported(), sys.meta_path) == before
    with pytest.raises(ImportError, match="undefined symbol"):
        importlib.import_module("flash_attn")

    layer, x = MHA(16, 2, causal=True, rotary_emb_dim=8), torch.randn(2, 5, 16)
    qkv = rotary.RotaryEmbedding(8)(layer.Wqkv(x).unflatten(-1, (3, 2, 8)))
    attended = fa.reference.flash_attn_qkvpacked_func(qkv, causal=True)
    torch.testing.assert_close(layer(x), layer.out_proj(attended.flatten(2)))


@pytest.mark.usefixtures("broken")
def test_code_that_prefers_an_early_flash_attn_3_keeps_its_result():
    def attend(x):
        try:
            import flash_attn_interface
        except (ImportError, OSError):
            return importlib.import_module("flash_attn").flash_attn_func(x, x, x)
        return flash_attn_interface.flash_attn_func(x, x, x)[0]

    x = torch.randn(2, 5, 2, 8)
    with fa.patch_flash_attn():
        torch.testing.assert_close(attend(x), fa.reference.flash_attn_func(x, x, x))
        with fa.patch_flash_attn(flash_attn_3=True):
            assert "flash_attn_interface" in sys.modules
        assert {name.partition(".")[0] for name in imported()} == {"flash_attn"}


@pytest.mark.usefixtures("broken")
def test_modules_that_were_imported_before_stay(monkeypatch):
    """FlashAttention-4 installs only flash_attn.cute, so `import flash_attn` works without ours."""
    package, theirs = ModuleType("flash_attn"), ModuleType("flash_attn.cute")
    package.__path__, package.cute = [], theirs
    for module in (package, theirs):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    with fa.patch_flash_attn():
        import flash_attn.cute

        assert (flash_attn.cute, flash_attn.flash_attn_func) == (theirs, fa.flash_attn_func)
    assert (sys.modules["flash_attn"], sys.modules["flash_attn.cute"]) == (package, theirs)


def test_the_back_end_does_not_take_the_stand_in_for_flash_attn(request):
    with simulated_gpu("flash_attn_2"):
        pass  # flash-attn's operators stay registered, and so prove nothing
    request.getfixturevalue("broken")
    with fa.patch_flash_attn():
        assert "undefined symbol" in flash_attn_2.unavailable()


@pytest.mark.usefixtures("broken")
def test_flash_attn_4_is_stood_in_for_only_on_request():
    fa.patch_flash_attn().remove()
    before = imported()
    with fa.patch_flash_attn():
        with fa.patch_flash_attn(flash_attn_4=True):
            from flash_attn.cute import flash_attn_func
            from flash_attn.cute.interface import flash_attn_varlen_func
        assert "flash_attn.cute" not in sys.modules
        assert "cute" not in vars(sys.modules["flash_attn"])
    fa.patch_flash_attn(flash_attn_4=True).remove()
    assert imported() == before
    assert flash_attn_func is cute.flash_attn_func
    assert flash_attn_varlen_func is cute.flash_attn_varlen_func


@pytest.mark.usefixtures("broken")
def test_flash_attn_4_is_stood_in_for_again_after_a_block_took_its_package_away():
    with fa.patch_flash_attn():
        fa.patch_flash_attn(flash_attn_4=True)
    with fa.patch_flash_attn(flash_attn_4=True):
        from flash_attn.cute import flash_attn_func
    assert flash_attn_func is cute.flash_attn_func
