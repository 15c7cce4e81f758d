"""The attention functions, under the module name that flash-attn also gives them.

It has the package's six attention functions and `flash_attn_with_kvcache`. It also has the four
separate passes, which libraries with an autograd Function of their own call, each under its
`_wrapped` name too.

- The backward pass takes any `out` and `softmax_lse`, such as those of a whole ring with one block
  of keys. To do so it runs the block's forward pass again, in linear memory.
- Differentiating it raises, since its caller keeps the lse outside the graph.
- With dropout it needs the `rng_state` of our forward pass. It refuses flash-attn's, and the None
  that ring-flash-attn passes.
- With causal ALiBi both passes use the true lse, so do not pair one of them with flash-attn's
  other.
"""

from ._api.flash import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from ._compat.flash_attn.flash_passes import (
    _flash_attn_backward,
    _flash_attn_forward,
    _flash_attn_varlen_backward,
    _flash_attn_varlen_forward,
)
from ._compat.flash_attn.kvcache import flash_attn_with_kvcache

# flash-attn's names for the same four, which diffusers imports.
_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
