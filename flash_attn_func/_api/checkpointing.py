"""What a policy for selective checkpointing needs to know of us."""

from __future__ import annotations

from typing import Any

from .._core.operators import ANY_PASS


def checkpoint_operators() -> list[Any]:
    """The operators that selective checkpointing must save, so that it does not rerun attention.

    They cover every attention function and drop-in, eagerly and under `torch.compile`. Saving them
    keeps each call's output and its log-sum-exp, both linear in length.

    A call whose dropout mask is drawn by a GPU vendor's kernel is still rerun. To skip it would
    leave the generator behind, and so change the masks of any dropout that follows it.

    Returns:
        A new list, for `create_selective_checkpoint_contexts` or for a policy of your own.

    Example:
        >>> from functools import partial
        >>> from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
        >>> keep = partial(create_selective_checkpoint_contexts, checkpoint_operators())
        >>> qkv = torch.randn(2, 16, 3, 4, 8, requires_grad=True)
        >>> out = checkpoint(flash_attn_qkvpacked_func, qkv, use_reentrant=False, context_fn=keep)
        >>> out.sum().backward()
    """
    return [ANY_PASS]
