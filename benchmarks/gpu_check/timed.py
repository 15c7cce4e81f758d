"""What is timed: the training steps, then calls that the host may bound, then the derivatives."""

from functools import partial

from .. import best_peer, gpu_targets
from ..contest import Row


def rows():
    targets = gpu_targets.rows(more_peers=False)
    steps = [row for row in targets if row.name.startswith("step")]
    tokens = gpu_targets.TOKENS // 4
    beside_sdpa = {
        "small step, causal (1, 8, 128, 64)": partial(
            best_peer.fused, (1, 8, 128, 64), causal=True
        ),
        "small step (32, 12, 197, 64)": partial(best_peer.fused, (32, 12, 197, 64)),
        "padded step (16, 12, 128, 64)": best_peer.key_padding,
        f"padded step (16, 12, {tokens}, 64)": partial(best_peer.key_padding, tokens=tokens),
        "decoding, 8 x 2048 padded keys": best_peer.decoding,
        "decoding, 8 x 2048 padded keys, 4 kv heads": partial(best_peer.decoding, kv_heads=4),
        "decoding, one head over 65,536 keys": best_peer.one_query,
    }
    others = [Row(name, None, build) for name, build in beside_sdpa.items()]
    return steps + others + [row for row in targets if row not in steps]
