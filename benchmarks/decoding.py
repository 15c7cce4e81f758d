"""A small decoding step on the CPU, beside SDPA after the same write to the cache.

python -m benchmarks.decoding
"""

from itertools import cycle

import torch
import torch.nn.functional as F

import flash_attn_func as fa

from . import timing

HEADS, DIM, CAPACITY = 8, 64, 512
TARGET = 3.0
# The slots in use before each call. Those that change are too many for any memo of shapes.
_LENGTHS = {"64 keys": [63], "1 to 300 keys": list(range(300))}


def _steps(lengths, as_tensor):
    q, k, v = torch.randn(3, 1, 1, HEADS, DIM)
    k_cache, v_cache = torch.randn(2, 1, CAPACITY, HEADS, DIM)
    ours = cycle([torch.tensor([n], dtype=torch.int32) if as_tensor else n for n in lengths])
    theirs = cycle(lengths)

    def step():
        return fa.flash_attn_with_kvcache(
            q, k_cache, v_cache, k, v, cache_seqlens=next(ours), causal=True
        )

    def sdpa_step():
        used = next(theirs)
        k_cache[:, used : used + 1], v_cache[:, used : used + 1] = k, v
        keys, values = (cache[:, : used + 1].transpose(1, 2) for cache in (k_cache, v_cache))
        return F.scaled_dot_product_attention(q.transpose(1, 2), keys, values).transpose(1, 2)

    return step, sdpa_step


@torch.no_grad()
def rows(match, rounds):
    """Results in the form that `timing.run_row` gives, for the rows whose name has `match`."""
    results = []
    for name, lengths in _LENGTHS.items():
        for kind in ("an int", "a tensor"):
            work = f"KV-cache step over {name}, cache_seqlens {kind}"
            if match not in work:
                continue
            steps = _steps(lengths, as_tensor=kind == "a tensor")
            seconds, peer = timing.median_times(steps, "cpu", 9 * rounds)
            results.append(
                {"work": work, "seconds": seconds, "peers": {"SDPA": peer}, "target": TARGET}
            )
    return results


if __name__ == "__main__":
    for row in rows("", 3):
        ours, sdpa = row["seconds"], row["peers"]["SDPA"]
        print(f"{row['work']}: {1e6 * ours:.0f} µs, {ours / sdpa:.1f} times SDPA's")
