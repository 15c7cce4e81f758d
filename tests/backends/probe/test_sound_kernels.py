"""A sound kernel passes its probe, and the program sees nothing of it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import flash_attn_func as fa
from flash_attn_func._backends import probe, registry, selection
from flash_attn_func._backends.probe import isolation, verdicts
from flash_attn_func._backends.probe.recipe import recipes
from flash_attn_func._backends.probe.sample import sample
from flash_attn_func._backends.protocol import Backend
from flash_attn_func._interface.arguments import dense_request
from flash_attn_func._problem import Inputs, Layout, Options, Problem

from ...simulators import ALL_VENDORS, simulated_gpu
from ...support.cases import cases, offsets_of
from ...support.compare import curvatures, gradients, tangents
from ...support.probing import assert_all_passed, halves, probing
from ...support.tools import qkv, randn
from ...support.vendors import with_gradients

HALVES = torch.float16, torch.bfloat16


def explore(strategy, examples, test):
    @settings(max_examples=examples * settings.default.max_examples // 100)
    @given(strategy)
    def each(case):
        test(case)

    each()


@pytest.mark.usefixtures("caught")
@pytest.mark.parametrize("name", ALL_VENDORS)
def test_every_call_that_a_vendor_takes_can_be_proved(name):
    dtypes = (*HALVES, torch.float32) if name == "aten_efficient" else HALVES
    with simulated_gpu(name):
        strategy = cases(dtypes=dtypes, dims=(8, 19), max_length=40)
        explore(strategy, 30, lambda case: gradients(*case.bind(fa)))
    assert_all_passed()


@pytest.mark.usefixtures("caught")
@pytest.mark.parametrize("queries", [1, 5])
def test_a_causal_call_with_pages_can_be_proved(queries):
    (q, _, _), (_, k, v) = halves(queries, batch=1), halves(256, batch=2)
    lengths = offsets_of([queries]), offsets_of([300]), queries, 300
    with simulated_gpu("flash_attn_2") as launches:
        fa.flash_attn_varlen_func(q[0], k, v, *lengths, causal=True, block_table=[[1, 0]])
    assert launches == ["varlen_fwd"] * 2
    assert_all_passed()


@pytest.fixture
def stand_in():
    """A back end with every pass and feature, in place of a GPU's. Yields what it has run."""
    tiled, load, served = selection.load("tiled"), selection.load, []

    def run(problem):
        served.append(problem)
        return selection.run_on_best(problem.with_options(backend="tiled"))

    features = tiled.features | {"block_table", "mapped_axes"}
    backend = Backend(tiled.passes, features, run)
    with (
        mock.patch.object(selection, "load", lambda n: backend if n == "triton" else load(n)),
        mock.patch.dict(registry.AUTOMATIC, cpu=("triton", "tiled")),
    ):
        yield served


@pytest.mark.usefixtures("caught", "stand_in")
def test_every_pass_and_operand_can_be_proved():
    def test(case):
        function, tensors = case.bind(fa)
        curvatures(function, tensors)
        if "dropout_p" not in case.options:
            mapped = torch.func.vmap(lambda first: tangents(function, (first, *tensors[1:])))
            mapped(torch.stack([tensors[0]] * 3))

    explore(cases(dtypes=(torch.bfloat16, torch.float32), dims=(4,), max_length=12), 15, test)
    assert_all_passed()


@pytest.mark.usefixtures("caught")
def test_a_paged_probe_crosses_a_page(stand_in):
    (q, _, _), (_, k, v) = qkv(5, batch=1), qkv(256, batch=3)
    layout = Layout(
        cu_seqlens_q=offsets_of([2, 3])[None],
        cu_seqlens_k=offsets_of([9, 4])[None],
        block_table=torch.tensor([[[2, 1], [0, 1]]], dtype=torch.int32),
    )
    selection.run_on_best(Problem((Inputs(q, k, v),), layout, Options(3, 9)))
    probed, _ = stand_in
    assert probed.k.shape[1] == 256 < probed.options.max_seqlen_k
    assert probed.layout.block_table.shape[-1] == 2
    assert_all_passed()


@pytest.mark.usefixtures("caught")
@pytest.mark.parametrize("packed", [False, True])
def test_a_program_is_proved_once_within_its_own_tables(stand_in, packed):
    def step(gain):
        def attend(q, k, v, table):
            def score_mod(score, b, h, i, j):
                return gain * score + table[b, h, i - j]

            options = {"window_size": (4, 0), "score_mod": score_mod}
            if not packed:
                return (fa.flash_attn_func(q, k, v, **options),)
            offsets = offsets_of([20] * 5)
            tensors = (x.flatten(0, 1) for x in (q, k, v))
            return (fa.flash_attn_varlen_func(*tensors, offsets, offsets, 20, 20, **options),)

        curvatures(attend, (*qkv(20, batch=5), randn(5, 4, 5)))
        return len(verdicts.outcomes)

    assert step(0.7) == step(0.8)
    assert all(problem.options.program_floats for problem in stand_in)
    assert_all_passed()


def test_an_unknown_operand_keeps_its_values_and_bounds_the_sizes():
    table = randn(3, 20, 30)
    call = dense_request(*qkv(20, 30, batch=3)).problem.with_inputs(captured={"table": table})
    small = sample(recipes(call)[0], call)
    assert_close(small.inputs[0].captured, {"table": table[:2]})
    assert (small.q.shape[:2], small.k.shape[:2]) == ((2, 17), (2, 25))


@pytest.mark.usefixtures("caught")
def test_one_probe_serves_other_sizes_and_values():
    with simulated_gpu("aten_flash") as launches:
        for batch, length, heads in ((2, 20, 4), (3, 50, 8), (5, 33, 12)):
            options = {"window_size": (length // 3, 0), "softmax_scale": 1 / length}
            fa.flash_attn_func(*halves(length, batch=batch, heads=heads), **options)
    assert launches == ["fwd"] * 4


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


def results_and_generator(step):
    return [t.tolist() for t in step()[:1]], torch.get_rng_state().tolist()


def operators(step):
    with Operators() as mode:
        step()
    return mode.seen


def flops(step):
    with FlopCounterMode(display=False) as counter:
        step()
    return counter.get_total_flops()


def profile(step):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        step()
    return sum(event.name.endswith(("bmm", "_attention_forward")) for event in profiler.events())


def graph(step):
    return make_fx(step)().code


@pytest.mark.parametrize("observe", [results_and_generator, operators, flops, profile, graph])
@pytest.mark.parametrize("dropout_p", [0.0, 0.1])
def test_the_first_call_looks_like_one_without_a_probe(observe, dropout_p):
    def step():
        return with_gradients(lambda *xs: fa.flash_attn_func(*xs, dropout_p), tensors)

    tensors, seen = halves(8), []
    for context in (nullcontext(), probing()):
        with simulated_gpu("flash_attn_2") as launches, context:
            torch.manual_seed(1)
            seen.append((observe(step), len(launches)))
    (unprobed, few), (probed, more) = seen
    assert probed == unprobed
    assert more > few


@pytest.mark.usefixtures("caught")
@pytest.mark.parametrize(
    "context",
    [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")],
    ids=["inference", "autocast", "default device"],
)
def test_the_callers_modes_do_not_reach_it(context):
    tensors = halves(8)
    with simulated_gpu("aten_flash"), context():
        probe.why_unproved("aten_flash", dense_request(*tensors).problem, selection._CONTESTANTS)
    assert_all_passed()


@pytest.mark.usefixtures("caught")
def test_a_default_tensor_type_on_another_device(monkeypatch):
    """`set_default_tensor_type` holds in every thread. Only a GPU has such a type to set."""
    thread = isolation._ProbeThread
    run = thread.run

    def run_elsewhere(self):
        with torch.device("meta"):
            run(self)

    monkeypatch.setattr(thread, "run", run_elsewhere)
    q, k, v = halves(8)
    with simulated_gpu("flash_attn_2"):
        with_gradients(lambda *qkv: fa.flash_attn_func(*qkv, dropout_p=0.1), (q, k, v))
        fa.flash_attn_with_kvcache(q, k, v, cache_seqlens=5)
    assert len(verdicts.outcomes) == 2
    assert_all_passed()


@pytest.mark.usefixtures("caught")
def test_a_compiled_graph_keeps_its_proof_when_lengths_change():
    def attend(q, k, v):
        return fa.flash_attn_func(q, k, v, 0.1)

    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    with simulated_gpu("flash_attn_2") as launches:
        compiled(*halves(9, 11))
        launches.clear()
        with torch.compiler.set_stance("fail_on_recompile"):
            compiled(*halves(23, 7))
    assert launches == ["fwd"]
    assert len(verdicts.outcomes) == 1


@pytest.mark.usefixtures("caught")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.torchscript
def test_dropout_under_jit_trace():
    with simulated_gpu("flash_attn_2"):
        torch.jit.trace(lambda *xs: fa.flash_attn_func(*xs, 0.1), halves(8), check_trace=False)
    assert_all_passed()


@pytest.mark.usefixtures("caught")
def test_threads_share_one_probe():
    tensors, together = halves(8), threading.Barrier(4)

    def call(_):
        together.wait()
        return fa.flash_attn_func(*tensors)

    with simulated_gpu("aten_flash") as launches, ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(4)))
    assert launches == ["fwd"] * 5


def test_graph_capture_trusts_only_what_is_proved(caught):
    tensors, capturing = halves(8), mock.patch.object(verdicts, "is_capturing", return_value=True)
    with simulated_gpu("aten_flash") as launches:
        with capturing:
            fa.flash_attn_func(*tensors)
        assert launches == []
        assert "make the same call once before capturing" in str(caught[0].message)
        fa.flash_attn_func(*tensors)
        with capturing:
            fa.flash_attn_func(*halves(12))
    assert launches == ["fwd"] * 3


@pytest.mark.usefixtures("caught")
def test_explain_and_the_variable_launch_no_probe(monkeypatch):
    with simulated_gpu("aten_flash") as launches:
        assert fa.explain(*halves(8)).backend == "aten_flash"
        monkeypatch.setenv("FLASH_ATTN_FUNC_PROBE", "0")
        fa.flash_attn_func(*halves(8))
    assert launches == ["fwd"]
