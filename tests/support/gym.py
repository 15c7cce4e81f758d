"""Every mask and score function of attn-gym, at one small size."""

from unittest import mock

import torch
from torch.nn.attention import flex_attention

# attn-gym imports this name for its demos, and torch 2.6 lacks it.
with mock.patch.object(
    flex_attention, "AuxRequest", getattr(flex_attention, "AuxRequest", None), create=True
):
    from attn_gym import masks, mods

BATCH, HEADS, LENGTH = 2, 2, 64
_OFFSETS = torch.tensor([0, 10, 37, LENGTH])
_TREE = [0, *(node // 2 for node in range(1, LENGTH))]


def _integers(stop, *shape):
    return torch.randint(stop, shape, generator=torch.Generator().manual_seed(0), dtype=torch.int32)


MASKS = {
    "causal": lambda: masks.causal_mask,
    "batchify": lambda: masks.batchify_mask_mod(masks.causal_mask, 24),
    "block diffusion": lambda: masks.generate_block_diffusion_mask(32, 4),
    "dilated window": lambda: masks.generate_dilated_sliding_window(12, 3),
    "documents": lambda: masks.generate_doc_mask_mod(masks.generate_prefix_lm_mask(3), _OFFSETS),
    "causal documents": lambda: masks.generate_packed_causal_doc_mask_mod(_OFFSETS),
    "flamingo": lambda: masks.generate_vision_cross_attention_mask_mod(
        torch.tensor([[0, 20], [15, 50]]), 32
    ),
    "global window": lambda: masks.generate_global_sliding_window(3, _integers(9, LENGTH) == 0),
    "jetspec tree": lambda: masks.generate_jetspec_tree_causal_mask_mod(
        5, masks.build_tree_ancestor_matrix(_TREE, "cpu")
    ),
    "jetspec training": lambda: masks.generate_jetspec_training_mask_mod(8, 6),
    "natten": lambda: masks.generate_natten(8, 8, 3, 5),
    "tiled natten": lambda: masks.generate_tiled_natten(8, 8, 3, 3, 4, 2),
    "morton natten": lambda: masks.generate_morton_natten(8, 8, 3, 3),
    "prefix": lambda: masks.generate_prefix_lm_mask(20),
    "shared prefix": lambda: masks.generate_shared_prefix_mask_mod(
        _OFFSETS, torch.tensor([0, 0, 0])
    ),
    "window": lambda: masks.generate_sliding_window(9),
    "sta 2d": lambda: masks.generate_sta_mask_mod_2d((6, 8), (2, 6), (2, 2), 10),
    "sta 3d": lambda: masks.generate_sta_mask_mod_3d((3, 4, 4), (1, 2, 4), (1, 2, 2), 16),
    "svg spatial": lambda: masks.generate_spatial_head_mask_mod(4, 5, 12, 2, True, 8),
    "svg temporal": lambda: masks.generate_temporal_head_mask_mod(4, 5, 12, 1),
    "vsa": lambda: masks.generate_vsa_mask_mod(_integers(4, BATCH, HEADS, 4, 2), 16),
    "vsa padding": lambda: masks.vsa.generate_vsa_padding_mask_mod(torch.tensor([16, 3, 9, 1]), 16),
}
_PAIRS = BATCH, LENGTH, LENGTH
# The function, given its learned tensors, and their shapes.
SCORES = {
    "activation": (mods.generate_activation_score_mod, ()),
    "alibi": (lambda: mods.generate_alibi_bias(HEADS), ()),
    "graphormer spatial": (
        lambda bias: mods.generate_graphormer_spatial_bias(bias, _integers(5, *_PAIRS)),
        [(HEADS, 5)],
    ),
    "graphormer edge": (
        lambda bias: mods.generate_graphormer_edge_bias(
            bias, _integers(4, *_PAIRS, 3), _integers(4, *_PAIRS)
        ),
        [(HEADS, 3, 4)],
    ),
    "latent attention": (
        lambda *rotary: mods.generate_mla_rope_score_mod(*rotary, 1),
        [(BATCH, HEADS, LENGTH, 4)] * 2,
    ),
    "sandwich": (lambda: mods.generate_sandwich_bias(HEADS, LENGTH), ()),
    "softcap": (lambda: mods.generate_tanh_softcap(2), ()),
}
# The options, and the error. docs/mods.md names these.
REFUSED = {
    "approximate softcap": (
        lambda: {"score_mod": lambda s, *_: mods.softcapping._tanh_approx(s)},
        "autograd.Function",
    ),
}
