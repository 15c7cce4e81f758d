"""`flash_attn_with_kvcache` against a loop, on our core and on flash-attn's kernel."""

import weakref
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import func

import flash_attn_func as fa
from flash_attn_func._backends import selection
from flash_attn_func._backends.vendor import devices
from flash_attn_func._torch_internals import cuda_attention
from flash_attn_func.flash_attn_interface import flash_attn_with_kvcache

from ..simulators import flash_kernels, simulated_gpu
from ..support.compare import assert_accurate
from ..support.rotation import rotated, tables
from ..support.tools import randn

ATTENTION_OPTIONS = ("softmax_scale", "causal", "window_size", "softcap", "sinks")


@st.composite
def steps(draw, dtype, device):
    """The arguments of one call. Every slot that is not in use holds NaN."""
    torch.manual_seed(draw(st.integers(0, 2**16)))

    def sometimes():
        return draw(st.integers(0, 2)) == 2

    def randn(*shape):
        return torch.randn(shape).to(device, dtype)

    def integers(values):
        return torch.tensor(
            values, device=device, dtype=draw(st.sampled_from([torch.int32, torch.int64]))
        )

    batch, length_q, kv_heads, group = (draw(st.integers(1, n)) for n in (3, 4, 2, 2))
    dim, page = draw(st.sampled_from([16, 24, 24, 17])), draw(st.sampled_from([0, 0, 0, 4, 256]))
    capacity, new = 2 * page or 12, draw(st.sampled_from([0, length_q, length_q, 3]))
    used = [draw(st.integers(0, capacity - new)) for _ in range(batch)]
    call = {"q": randn(batch, length_q, kv_heads * group, dim)}
    if sometimes():
        call["cache_seqlens"], used = used[0], used[:1] * batch
    elif new or not sometimes():
        call["cache_seqlens"] = integers(used)
    else:
        used = [capacity] * batch
    if sometimes():
        call["cache_leftpad"] = integers([draw(st.integers(0, n)) for n in used])
    order = torch.randperm(2 * batch + 1).tolist()
    if page:
        pairs = enumerate(zip(order[::2], order[1::2], strict=False))
        call["block_table"] = integers(
            [[a, b if used[i] + new > page else -1] for i, (a, b) in pairs]
        )
    elif sometimes():
        call["cache_batch_idx"] = integers(order[:batch])
    cache = randn(len(order), page or capacity, 2, kv_heads, dim) * torch.nan
    call["k_cache"], call["v_cache"] = cache[:, :, 0], cache[:, :, 1]
    for b in range(batch):
        where = places(call, b, used[b])
        cache[where] = randn(len(where[0]), 2, kv_heads, dim)
    if new:
        call["k"], call["v"] = randn(batch, new, kv_heads, dim), randn(batch, new, kv_heads, dim)
    if new and draw(st.booleans()):
        columns = draw(st.sampled_from([8, 8, 3]))
        call["rotary_cos"], call["rotary_sin"] = tables(capacity + 4, columns, dtype, device)
        call["rotary_interleaved"] = draw(st.booleans())
    call["causal"] = draw(st.booleans())
    if sometimes():
        call["window_size"] = draw(st.tuples(*[st.sampled_from([-1, 0, 2, 999])] * 2))
    if sometimes():
        call["softcap"], call["softmax_scale"] = 2.0, draw(st.sampled_from([0.3, 0.3, -0.3]))
    if sometimes():
        call["alibi_slopes"] = 0.1 * torch.rand(batch, kv_heads * group, device=device)
    if sometimes():
        call["sinks"] = randn(kv_heads * group)
    return call


def places(call, b, stop):
    """Where the keys of sequence b are, up to slot `stop`."""
    slots = torch.arange(int(call["cache_leftpad"][b]) if "cache_leftpad" in call else 0, stop)
    if "block_table" in call:
        page = call["k_cache"].shape[1]
        return call["block_table"].cpu()[b, slots // page].long(), slots % page
    row = int(call["cache_batch_idx"][b]) if "cache_batch_idx" in call else b
    return torch.full_like(slots, row), slots


def plain(call, dtype):
    """out, lse and the caches, computed in `dtype`."""
    caches = [call[name].to(dtype, copy=True) for name in ("k_cache", "v_cache")]
    capacity = caches[0].shape[1] * (2 if "block_table" in call else 1)
    lengths = torch.as_tensor(call.get("cache_seqlens", capacity)).expand(len(call["q"])).tolist()
    new, results = call["k"].shape[1] if "k" in call else 0, []
    for b, used in enumerate(lengths):
        q, where = call["q"][b].to(dtype), places(call, b, used + new)
        if new:
            k = call["k"][b].to(dtype)
            if "rotary_cos" in call:
                turn, style = (call["rotary_cos"], call["rotary_sin"]), call["rotary_interleaved"]
                moving = call["causal"] or call.get("window_size", (-1, -1)) != (-1, -1)
                q = rotated(q, *turn, used + moving * torch.arange(len(q)), style)
                k = rotated(k, *turn, used + torch.arange(new), style)
            tail = where[0][-new:], where[1][-new:]
            caches[0][tail], caches[1][tail] = k, call["v"][b].to(dtype)
        options = {name: call[name] for name in ATTENTION_OPTIONS if name in call}
        if "alibi_slopes" in call:
            options["alibi_slopes"] = call["alibi_slopes"][b].to(
                torch.promote_types(dtype, torch.float32)
            )
        tensors = q[None], caches[0][where][None], caches[1][where][None]
        results.append(fa.reference.flash_attn_func(*tensors, return_lse=True, **options))
    out, lse = (torch.cat(parts) for parts in zip(*results, strict=True))
    return out, lse.masked_fill(lse == -torch.inf, torch.inf), *caches


@pytest.mark.parametrize(
    ("dtype", "device", "simulate"),
    [
        (torch.float64, "cpu", None),
        (torch.float16, "cpu", "flash_attn_2"),
        (torch.float16, "cpu", "flash_attn_3"),
        (torch.float16, "cpu", "aten_flash"),
        pytest.param(torch.float16, "cuda", None, marks=pytest.mark.gpu),
    ],
)
def test_matches_a_loop(dtype, device, simulate):
    share = 2 if simulate in ("flash_attn_3", "aten_flash") else 1  # which share most of a route

    @settings(max_examples=settings.default.max_examples // share)
    @given(steps(dtype, device))
    def test(call):
        expected = plain(call, torch.float64)
        rounded = plain(call, dtype) if dtype.itemsize == 2 else [None] * 4
        results = flash_attn_with_kvcache(**call, return_softmax_lse=True)
        actual = *results, call["k_cache"], call["v_cache"]
        for triple in zip(actual, expected, rounded, strict=True):
            assert torch.equal(triple[0].isnan(), triple[1].isnan())
            finite = [None if t is None else t.masked_fill(t.isnan(), 0) for t in triple]
            assert_accurate(*finite, factor=2, precision=dtype)

    with simulated_gpu(simulate) if simulate else nullcontext() as launches:
        test()
    kernels = {"flash_attn_2": "fwd_kvcache", "flash_attn_3": "fa3_fwd", "aten_flash": "varlen_fwd"}
    assert not simulate or kernels[simulate] in launches


@pytest.mark.parametrize("backend", ["native_cpu", "flash_attn_3", "aten_flash"])
@pytest.mark.parametrize("leftpad", [False, True])
@pytest.mark.parametrize("layout", ["lengths", "rows", "pages"])
def test_the_cache_is_read_where_it_lies(layout, leftpad, backend, monkeypatch):
    lengths, order = torch.tensor([2, 254, 0, 1, 3]), torch.randperm(10)
    k_cache, v_cache = randn(2, 10, 256, 2, 8).half()
    (k, v), q = randn(2, 5, 2, 2, 8).half(), randn(5, 3, 4, 8).half()
    call = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v, "causal": True}
    call |= {"cache_seqlens": lengths, "cache_leftpad": lengths // 2 if leftpad else None}
    call["block_table"] = order.view(5, 2) if layout == "pages" else None
    call["cache_batch_idx"] = order[:5] if layout == "rows" else None
    call = {name: value for name, value in call.items() if value is not None}
    expected, rounded = plain(call, torch.float64), plain(call, torch.float16)
    served, run = [], selection.load(backend).run
    monkeypatch.setattr(selection.load(backend), "run", lambda p: served.append(p) or run(p))
    with nullcontext() if backend == "native_cpu" else simulated_gpu(backend):
        results = flash_attn_with_kvcache(**call, return_softmax_lse=True)
    for triple in zip((*results, k_cache, v_cache), expected, rounded, strict=True):
        assert_accurate(*triple, factor=2, precision=torch.float16)

    if backend == "flash_attn_3" and leftpad and layout == "lengths":
        assert not served  # segment ids, for a back end that takes them
        return
    (problem,) = served
    lacks_pages = leftpad or (layout == "pages" and not cuda_attention.FLASH_HAS_PAGES)
    if backend == "aten_flash" and layout != "lengths" and lacks_pages:
        assert problem.k.shape[:2].numel() <= (lengths + 2).sum()
    else:
        assert problem.k.data_ptr() == k_cache.data_ptr()
        assert problem.v.data_ptr() == v_cache.data_ptr()


@pytest.mark.parametrize("heads_first", [(), ("k_cache",), ("k_cache", "v_cache")], ids=len)
def test_torchs_kernel_reads_rows_that_lie_alike_in_both_caches(heads_first):
    call = simple_call(torch.float16)
    for name in heads_first:
        call[name] = call[name].transpose(1, 2).contiguous().transpose(1, 2)
    expected, rounded = plain(call, torch.float64), plain(call, torch.float16)
    with simulated_gpu("aten_flash") as launches:
        assert_accurate(flash_attn_with_kvcache(**call), expected[0], rounded[0], factor=2)
    assert launches == ([] if len(heads_first) == 1 else ["varlen_fwd"])


@pytest.mark.parametrize("lengths", [4, [6, 3]])
def test_num_splits_reaches_flash_attns_kernel_even_where_cudnn_is_preferred(lengths):
    call = simple_call(torch.float16, cache_seqlens=lengths, causal=False, num_splits=3)
    with (
        mock.patch.object(flash_kernels, "fwd_kvcache", wraps=flash_kernels.fwd_kvcache) as kernel,
        simulated_gpu("aten_cudnn", "flash_attn_2"),
    ):
        flash_attn_with_kvcache(**call)
    assert kernel.call_args.args[-1] == 3


def test_no_offsets_outlive_a_step_on_the_stream_of_a_cuda_graph():
    kernel, given = flash_kernels.varlen_fwd, []

    def watched(q, k, v, out, cu_q, cu_k, *rest):
        given.extend(weakref.ref(offsets.untyped_storage()) for offsets in (cu_q, cu_k))
        return kernel(q, k, v, out, cu_q, cu_k, *rest)

    with (
        mock.patch.object(flash_kernels, "varlen_fwd", watched),
        mock.patch.object(devices, "is_on_default_stream", return_value=False),
        simulated_gpu("aten_flash"),
    ):
        flash_attn_with_kvcache(**simple_call(torch.float16))
    assert [storage() for storage in given] == [None, None]


def simple_call(dtype=torch.float32, **changes):
    q, k, v = torch.randn(3, 2, 2, 2, 16).to(dtype)
    k_cache, v_cache = (torch.randn(2, 8, 2, 16).to(dtype) for _ in range(2))
    call = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v, "causal": True}
    return call | {"cache_seqlens": torch.tensor([6, 3])} | changes


def test_decoding_equals_one_causal_call():
    (q, k, v), (cos, sin) = torch.randn(3, 2, 7, 2, 8), tables(7, 4, torch.float32)
    caches = torch.full((2, 2, 7, 2, 8), torch.nan)
    outs = [
        flash_attn_with_kvcache(q[:, s], *caches, k[:, s], v[:, s], cos, sin, s.start, causal=True)
        for s in (slice(0, 5), slice(5, 6), slice(6, 7))
    ]
    q, k = (rotated(x, cos, sin, torch.arange(7), True) for x in (q, k))
    torch.testing.assert_close(
        torch.cat(outs, 1), fa.reference.flash_attn_func(q, k, v, causal=True)
    )


COS, SIN = tables(8, 8, torch.float16)


@pytest.mark.parametrize("simulate", [False, True])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cache_seqlens": 7}, "cache_seqlens, for the new tokens to fit the cache, .* got 7"),
        ({"cache_seqlens": torch.tensor([0, 7])}, "to fit the cache, .* below 7, got 7"),
        ({"cache_seqlens": torch.tensor([0, -1])}, "cache_seqlens.* got -1"),
        ({"cache_seqlens": torch.tensor([0, 2**32])}, "cache_seqlens.* got 4294967296"),
        ({"cache_seqlens": [0, 1, 2]}, "cache_seqlens must fit"),
        ({"cache_seqlens": None}, "need cache_seqlens"),
        ({"cache_batch_idx": [0, 2]}, "cache_batch_idx must be at least 0 and below 2, got 2"),
        ({"cache_leftpad": [0, 4]}, "cache_seqlens - cache_leftpad"),
        ({"cache_leftpad": [0, -1]}, "cache_leftpad must be at least 0"),
        ({"block_table": [[0], [1]], "cache_seqlens": [7, 0]}, "to fit the cache"),
        ({"block_table": [[0, 2], [1, 1]], "cache_seqlens": [7, 0]}, "block_table .* got 2"),
        ({"block_table": [[0], [1]], "cache_batch_idx": [0, 2]}, "cache_batch_idx .* got 2"),
        ({"rotary_cos": COS[:7], "rotary_sin": SIN[:7]}, "to fit rotary_cos"),
        ({"rotary_cos": COS}, "rotary_sin must be a dense tensor"),
        ({"rotary_cos": COS, "rotary_sin": SIN, "k": None, "v": None}, "need new keys"),
        ({"v": None}, "v must be a dense tensor"),
        ({"v": torch.ones(2, 3, 2, 16).half()}, r"v must have shape \(2, 2, 2, 16\)"),
        ({"k": torch.ones(2, 2, 2, 16)}, "k must have the dtype of k_cache"),
        ({"window_size": 3}, "window_size"),
        ({"alibi_slopes": torch.ones(3)}, "alibi_slopes"),
    ],
)
def test_bad_input_raises_before_anything_is_written(simulate, changes, message):
    call = simple_call(torch.float16, **changes)
    before = call["k_cache"].clone(), call["v_cache"].clone()
    with (
        simulated_gpu("flash_attn_2") if simulate else nullcontext(),
        pytest.raises((ValueError, TypeError), match=message),
    ):
        flash_attn_with_kvcache(**call)
    torch.testing.assert_close((call["k_cache"], call["v_cache"]), before, atol=0, rtol=0)


def fail_in_the_pass(monkeypatch, error):
    def run(problem):
        raise error("in the pass")

    monkeypatch.setattr(selection, "run_on_best", run)


@pytest.mark.parametrize(
    "layout",
    [{}, {"cache_seqlens": 3}, {"cache_batch_idx": [1, 0]}, {"block_table": [[1], [0]]}],
    ids=["lengths", "one length", "rows", "pages"],
)
@pytest.mark.parametrize(
    "failure", ["declined", "out of memory", "interrupt", "leaf v_cache", "inference v_cache"]
)
def test_a_failure_leaves_the_cache_and_the_generator_as_they_were(failure, layout, monkeypatch):
    call, error = simple_call(softcap=2.0, **layout), RuntimeError
    if failure == "leaf v_cache":
        call["v_cache"].requires_grad_()
    elif failure == "inference v_cache":
        with torch.inference_mode():
            call["v_cache"] = call["v_cache"].clone()
    elif failure != "declined":
        error = KeyboardInterrupt if failure == "interrupt" else torch.OutOfMemoryError
        fail_in_the_pass(monkeypatch, error)

    def state():
        return call["k_cache"].clone(), call["v_cache"].clone(), torch.get_rng_state()

    before = state()
    with fa.use_backend("aten_cpu" if failure == "declined" else None), pytest.raises(error):
        flash_attn_with_kvcache(**call)
    torch.testing.assert_close(state(), before, atol=0, rtol=0)


def test_a_failure_leaves_the_caches_derivatives_as_they_were(monkeypatch):
    call = simple_call()
    earlier, k = call["k_cache"].requires_grad_(), call["k"].requires_grad_()
    call["k_cache"] = earlier.clone()
    fail_in_the_pass(monkeypatch, MemoryError)
    with pytest.raises(MemoryError):
        flash_attn_with_kvcache(**call)
    gradients = torch.autograd.grad(call["k_cache"].sum(), (earlier, k), materialize_grads=True)
    torch.testing.assert_close(gradients, (torch.ones_like(earlier), torch.zeros_like(k)))


@pytest.mark.parametrize("option", [{"softmax_scale": 1e-50}, {"softcap": 1e39}], ids=str)
@pytest.mark.parametrize("simulate", [False, True])
def test_numbers_beyond_float32(simulate, option):
    call = simple_call(torch.float16, **option)
    expected = plain(call, torch.float64)[0]
    with simulated_gpu("flash_attn_2") if simulate else nullcontext():
        assert_accurate(flash_attn_with_kvcache(**call), expected, expected.half(), factor=2)


def backward(function, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(function(x).sum(), x)[0]


@pytest.mark.parametrize("name", ["q", "k", "v_cache"])
@pytest.mark.parametrize(
    "derivative",
    [
        backward,
        lambda f, x: func.grad(lambda x: f(x).sum())(x),
        lambda f, x: func.jvp(f, (x,), (torch.ones_like(x),))[1],
    ],
    ids=["backward", "grad", "jvp"],
)
def test_a_derivative_is_never_silently_zero(name, derivative):
    """Even where flash-attn's kernel could serve, and through the cache into a later step."""
    call = simple_call(torch.float16, cache_seqlens=4)

    def two_steps(x):
        given = {
            n: t.clone() if isinstance(t, torch.Tensor) else t
            for n, t in (call | {name: x}).items()
        }
        first = flash_attn_with_kvcache(**given)
        return first + flash_attn_with_kvcache(
            call["q"], given["k_cache"], given["v_cache"], cache_seqlens=6
        )

    def reference(x):
        given = call | {name: x}
        k, v = (
            torch.cat([given[f"{n}_cache"][:, :4].to(x.dtype), given[n].to(x.dtype)], 1)
            for n in "kv"
        )
        first = fa.reference.flash_attn_func(given["q"].to(x.dtype), k, v, causal=True)
        return first + fa.reference.flash_attn_func(call["q"].to(x.dtype), k, v)

    with simulated_gpu("flash_attn_2"):
        actual = derivative(two_steps, call[name])
    assert actual.any()
    assert_accurate(
        actual, derivative(reference, call[name].double()), derivative(reference, call[name])
    )


def test_a_write_is_seen_by_autograd():
    call, q = simple_call(torch.float16), torch.randn(2, 1, 2, 16).half().requires_grad_()
    with simulated_gpu("flash_attn_2") as launches:
        out = flash_attn_with_kvcache(q, call["k_cache"], call["v_cache"])
        flash_attn_with_kvcache(**call)
        assert launches == ["fwd_kvcache"] * 2
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()


def test_kernel_serves_inference_mode_unless_another_back_end_is_forced():
    with simulated_gpu("flash_attn_2") as launches, torch.inference_mode():
        flash_attn_with_kvcache(**simple_call(torch.float16))
        with fa.use_backend("tiled"):
            flash_attn_with_kvcache(**simple_call(torch.float16))
    assert launches == ["fwd_kvcache"]


@pytest.mark.parametrize("route", ["compile", "vmap", "autocast"])
def test_under(route):
    rotary = {"rotary_cos": COS, "rotary_sin": SIN, "rotary_interleaved": False}
    call = simple_call(torch.bfloat16, cache_leftpad=torch.tensor([2, 0]), **rotary)
    expected, rounded = plain(call, torch.float64), plain(call, torch.bfloat16)
    if route == "compile":
        out = torch.compile(flash_attn_with_kvcache, backend="aot_eager", fullgraph=True)(**call)
    elif route == "vmap":
        rows = {n: t[:, None] for n, t in call.items() if n != "causal" and n not in rotary}
        out = func.vmap(lambda row: flash_attn_with_kvcache(**call | row))(rows)[:, 0]
    else:
        with torch.autocast("cpu"):
            out = flash_attn_with_kvcache(**call | {"q": call["q"].float(), "k": call["k"].float()})
    assert_accurate(out, expected[0], rounded[0], factor=2)
    assert_accurate(call["k_cache"], expected[2], rounded[2], factor=2)


@pytest.mark.parametrize("batch", [0, 2])
def test_empty_cache(batch):
    q, cache = torch.ones(batch, 1, 2, 8), torch.full((2, 4, 2, 8), torch.nan)
    for lengths in (0, torch.zeros(batch, dtype=torch.int32)):
        out, lse = flash_attn_with_kvcache(
            q, cache, cache, cache_seqlens=lengths, return_softmax_lse=True
        )
        assert torch.equal(out, torch.zeros_like(q))
        assert (lse == torch.inf).all()


def test_compiled_decoding_loop_reuses_one_graph():
    torch._dynamo.reset()
    step = torch.compile(flash_attn_with_kvcache, backend="aot_eager", fullgraph=True, dynamic=True)
    for length in (2, 3, 5):
        call = simple_call(cache_seqlens=length)
        expected = plain(call, torch.float64)
        with torch._dynamo.config.patch(error_on_recompile=length > 2):
            assert_accurate(step(**call), expected[0])
        assert_accurate(call["k_cache"], expected[2])
