"""Random calls of the six functions, as a Hypothesis strategy."""

from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import accumulate

import torch
from hypothesis import strategies as st

import flash_attn_func as fa

from .overheads import seed

FLASH_FEATURES = frozenset({"packed", "causal", "window", "scale", "softcap", "alibi", "dropout"})
ALL_FEATURES = FLASH_FEATURES | {
    "v_dim",
    "mask",
    "segments",
    "offset",
    "sinks",
    "lse",
    "learnable",  # derivatives in the float mask and the slopes
    "tensor_scale",
    "paged",
}


@dataclass(frozen=True)
class Case:
    """One call. Sizes and options are plain values, so that a failure prints readably."""

    seed: int
    dtype: torch.dtype
    device: str
    packing: str  # "", "kv" or "qkv"
    strides: str
    batch: int
    lengths_q: tuple[int, ...]  # one length if dense, else one for each sequence
    lengths_k: tuple[int, ...]
    heads: int
    kv_heads: int
    dim: int
    v_dim: int
    options: dict
    extras: dict  # the tensor options to make, and in what form

    @property
    def packed(self):
        return "trailing" in self.extras

    @property
    def name(self):
        packing = f"{self.packing}packed_" if self.packing else ""
        return f"flash_attn_{'varlen_' * self.packed}{packing}func"

    @property
    def uses_lse(self):
        return "return_lse" in self.options or "sinks" in self.extras

    def arguments(self):
        """(differentiable, fixed), both by parameter name."""
        generator = torch.Generator().manual_seed(self.seed)
        differentiable, fixed = self._qkv(generator), dict(self.options)
        if self.packed:
            fixed |= self._offsets(generator)
        for name, tensor in self._tensor_options(generator).items():
            learnable = name in ("sinks", "softmax_scale") or (
                "learnable" in self.extras and tensor.is_floating_point()
            )
            # In a half type the error of a one-number gradient is a single random draw, so
            # test_options.py compares those over many seeds instead.
            learnable = learnable and self.dtype.itemsize > 2
            (differentiable if learnable else fixed)[name] = tensor.to(self.device)
        return differentiable, fixed

    def bind(self, module, **overrides):
        """A function from the differentiable tensors to a tuple of outputs, and those tensors."""
        differentiable, fixed = self.arguments()
        attend = getattr(module, self.name)

        def function(*tensors):
            seed(self.seed)
            given = dict(zip(differentiable, tensors, strict=True))
            result = attend(**(fixed | given | overrides))
            return result if isinstance(result, tuple) else (result,)

        return function, tuple(differentiable.values())

    def dropout_mask(self, backend):
        """The weights that `backend` keeps for this call, or None without dropout."""
        if "dropout_p" not in self.options:
            return None
        function, tensors = self.bind(fa, return_attn_probs=True, return_lse=False)
        with fa.use_backend(backend):
            return ~function(*tensors)[2].signbit()

    def _qkv(self, generator):
        def make(lengths, *rest, paged=False):
            lead = (self.batch, lengths[0])
            if self.packed:
                lead = (sum(lengths) + self.extras["trailing"],)
            if paged:
                lead = (self._pages * self.batch + 1, self.extras["page_size"])
            values = torch.randn(*lead, *rest, generator=generator, dtype=torch.float64)
            return restride(values.to(self.device, self.dtype), self.strides)

        if self.packing == "qkv":
            return {"qkv": make(self.lengths_q, 3, self.heads, self.dim)}
        q, paged = make(self.lengths_q, self.heads, self.dim), "page_size" in self.extras
        if self.packing == "kv":
            return {"q": q, "kv": make(self.lengths_k, 2, self.kv_heads, self.dim)}
        return {
            "q": q,
            "k": make(self.lengths_k, self.kv_heads, self.dim, paged=paged),
            "v": make(self.lengths_k, self.kv_heads, self.v_dim, paged=paged),
        }

    @property
    def _pages(self):
        return max(self.lengths_k) // self.extras["page_size"] + 1

    def _offsets(self, generator):
        sides = {"_q": self.lengths_q, "_k": self.lengths_k}
        result = {}
        for side, lengths in ({"": self.lengths_q} if self.packing == "qkv" else sides).items():
            result[f"cu_seqlens{side}"] = offsets_of(lengths, self.device)
            result[f"max_seqlen{side}"] = max(lengths)
        if "page_size" in self.extras:
            blocks = torch.randperm(self._pages * self.batch, generator=generator)
            result["block_table"] = blocks.view(self.batch, -1).to(self.device, torch.int32)
        return result

    def _tensor_options(self, generator):
        wide = torch.promote_types(self.dtype, torch.float32)
        length_q, length_k, extras = self.lengths_q[0], self.lengths_k[0], self.extras

        def uniform(*shape):
            return torch.rand(shape, generator=generator, dtype=wide)

        def integers(low, high, *shape):
            return torch.randint(low, high, shape, generator=generator)

        made = {}
        if "slopes" in extras:
            made["alibi_slopes"] = 0.3 * uniform(*[self.batch][: extras["slopes"]], self.heads)
        if "sinks" in extras:
            made["sinks"] = 4 * uniform(self.heads) - 1
        if "tensor_scale" in extras:
            made["softmax_scale"] = (0.5 + uniform()) * self.dim**-0.5
        if "offsets" in extras:
            made["q_offset"] = integers(-3, length_k + 2, *[self.batch][: extras["offsets"]])
        if "segments" in extras:
            for name, length in (("q_segment_ids", length_q), ("kv_segment_ids", length_k)):
                ids = integers(-1, 3, self.batch, length)
                made[name] = ids.sort().values if extras["segments"] == "runs" else ids
        if "mask" in extras:
            kind, full = extras["mask"]
            sizes = self.batch, self.heads, length_q, length_k
            shape = [size if keep else 1 for size, keep in zip(sizes, full, strict=True)]
            visible = uniform(*shape) < 0.7
            if kind == "blocks":
                coarse = uniform(*shape[:2], shape[2] // 64 + 1, shape[3] // 32 + 1) < 0.4
                fine = coarse.repeat_interleave(64, 2).repeat_interleave(32, 3)
                visible &= fine[..., : shape[2], : shape[3]]
            bias = (2 * uniform(*shape)).masked_fill(~visible, -torch.inf).to(self.dtype)
            mask = bias if kind == "float" else visible
            made["attn_mask"] = mask.mT.contiguous().mT if self.strides == "last stride" else mask
        return made


def offsets_of(lengths, device="cpu"):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def restride(tensor, strides):
    """The same values in another memory layout."""
    if strides == "heads first":
        return tensor.transpose(-2, -3).contiguous().transpose(-2, -3)
    if strides == "last stride":
        return tensor.mT.contiguous().mT
    if strides == "sliced":  # unaligned, with NaN on both sides of every row
        return torch.nn.functional.pad(tensor, (1, 2), value=torch.nan)[..., 1:-2]
    return tensor


# Making and validating a strategy takes longer than drawing from it, so each is made once.
between = cache(st.integers)
_MASK_AXES = st.tuples(*[st.sampled_from([True, True, False])] * 4)


@lru_cache(maxsize=None, typed=True)
def among(*values):
    return st.sampled_from(values)


@cache
def _lengths(count, least, most):
    return st.tuples(*[between(least, min(9, most)) | between(most // 4 + 1, most)] * count)


@cache
def _windows(most):
    return st.tuples(*[between(-1, 4) | between(0, most)] * 2)


@st.composite
def cases(
    draw,
    *,
    dtypes=(torch.float64,),
    device="cpu",
    features=ALL_FEATURES,
    max_length=300,
    dims=(1, 4, 8, 19),
    max_batch=3,
):
    def wants(feature, odds=3):
        return feature in features and draw(between(1, odds)) == odds

    packed, packing = wants("packed"), draw(among("", "", "kv", "qkv"))
    batch, kv_heads = draw(between(1, max_batch)), draw(between(1, 2))
    lengths = _lengths(batch, 0, max_length) if packed else _lengths(1, 1, max_length)
    lengths_q = draw(lengths)
    lengths_k = lengths_q if packing == "qkv" or draw(st.booleans()) else draw(lengths)
    dim = draw(among(*dims))

    options, extras = {}, {}
    if packed:
        extras["trailing"] = draw(among(0, 0, 3))
        if not packing and wants("paged"):
            extras["page_size"] = draw(among(4, 256))
    if wants("causal", 2):
        options["causal"] = True
    if wants("window"):
        options["window_size"] = draw(_windows(max_length))
    if wants("tensor_scale", 6):
        extras["tensor_scale"] = True
    elif wants("scale", 4):
        options["softmax_scale"] = draw(among(0.25, 0.0, -0.125))
    if wants("softcap", 4):
        options["softcap"] = draw(among(1.5, 30.0))
    if wants("dropout", 4):
        options["dropout_p"] = draw(among(0.1, 0.5))
    if wants("lse"):
        options["return_lse"] = True
    if wants("offset", 6):
        options["q_offset"] = draw(between(-3, max(lengths_k) + 1))
    elif wants("offset", 6):
        extras["offsets"] = draw(between(0, 1))
    if wants("alibi", 4):
        extras["slopes"] = draw(between(0, 1))
    if wants("sinks", 6):
        extras["sinks"] = True
    if not packed and wants("segments", 4):
        extras["segments"] = draw(among("runs", "scattered"))
    if not packed and wants("mask"):
        kind = draw(among("bool", "float", "float", "blocks"))
        extras["mask"] = kind, draw(_MASK_AXES)
    if wants("learnable", 2):
        extras["learnable"] = True

    return Case(
        seed=draw(between(0, 2**16)),
        dtype=draw(among(*dtypes)),
        device=device,
        packing=packing,
        strides=draw(among("contiguous", "heads first", "last stride", "sliced")),
        batch=batch,
        lengths_q=lengths_q,
        lengths_k=lengths_k,
        heads=kv_heads * (1 if packing == "qkv" else draw(between(1, 3))),
        kv_heads=kv_heads,
        dim=dim,
        v_dim=draw(among(*dims)) if not packing and wants("v_dim") else dim,
        options=options,
        extras=extras,
    )
