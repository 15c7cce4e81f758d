"""The torch function modes: one for exact layers, and one that replaces SDPA as well."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.compiler import is_dynamo_compiling

from ..._compat.bypass import warn_of_bypass
from ..._compat.sdpa.attention import scaled_dot_product_attention
from ..._compat.sdpa.subclasses import tensor_likes
from ..._distributed.exact import (
    ACROSS_RANKS,
    COLLECTIVE_LEAF,
    call_across_ranks,
    is_beyond_autograd,
    layer_result,
    path_of_collective,
    process_groups,
)
from ..._exact import ENTRIES_OF, REWRITTEN, UNREACHED, call_exactly, may_be_differentiated
from ..._settings import OurMode, require_proven_reruns, run_inside, run_outside, this_thread
from ..._torch_internals import forward_mode_active
from ..._torch_internals.context_parallel import is_context_parallel
from ..._torch_internals.dynamo import never_a_frame_of_its_own
from ..._torch_internals.interception import function_modes, torch_sdpa, with_globals
from ..._tracing import dynamo_leaves
from ..._tracing.subclasses import overriding
from .fast_path import OVERRIDES_IN_A_BLOCK
from .rerouting import Rerouting

_torch_multi_head_attention = F.multi_head_attention_forward
_multi_head_attention = with_globals(
    _torch_multi_head_attention, {torch_sdpa.__name__: scaled_dot_product_attention}
)
_sdpa_operator = torch.ops.aten.scaled_dot_product_attention
_sdpa_overload = _sdpa_operator.default

_MULTI_HEAD_PARAMETERS = list(inspect.signature(_torch_multi_head_attention).parameters)
_NEED_WEIGHTS_POSITION = _MULTI_HEAD_PARAMETERS.index("need_weights")
_DROPOUT_POSITION = _MULTI_HEAD_PARAMETERS.index("dropout_p")
_SDPA_DROPOUT_POSITION = 4
_NEED_WEIGHTS = (
    "replace_sdpa cannot reach nn.MultiheadAttention with need_weights=True, its default, which "
    "builds the weights in quadratic memory. Pass need_weights=False."
)
_NEED_WEIGHTS_OF_ALL_RANKS = (
    "inside context_parallel, nn.MultiheadAttention with need_weights=True, its default, would "
    "attend only to this rank's tokens. Pass need_weights=False."
)

_PLAIN_TYPES = frozenset([torch.Tensor, torch.nn.Parameter])
_SPELLINGS = [*ENTRIES_OF, *REWRITTEN]
# By identity, since a mode may get a callable that has no hash.
_POSITIONS = {id(function): position for position, function in enumerate(_SPELLINGS)}
_WATCHED = {*_POSITIONS, *map(id, [torch_sdpa, _sdpa_operator, _sdpa_overload])}
_WATCHED.add(id(_torch_multi_head_attention))


class ExactLayers(OurMode):
    overrides = OVERRIDES_IN_A_BLOCK, ACROSS_RANKS
    is_in_graph = False

    def __init__(self) -> None:
        if UNREACHED is not None:
            UNREACHED()

    def is_on(self) -> bool:
        """False in a backward pass begun in the block: it may recompute calls made outside."""
        return this_thread.settings.layers is not None

    def reach_reruns(self, has_dropout: bool = False) -> None:
        """See to it that a checkpoint around this call runs it here again, as any block does."""
        require_proven_reruns()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            return self._call(func, types, args, kwargs or {})
        if id(func) in _WATCHED:
            result = self._call(func, types, args, kwargs or {})
            return layer_result(result) if process_groups else result
        if process_groups:
            return call_across_ranks(func, args, kwargs or {})
        return func(*args, **kwargs) if kwargs else func(*args)

    def _call(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_dynamo_compiling():
            return self._call_in_graph(func, args, kwargs)
        is_needed = id(func) in _POSITIONS and (self.is_in_graph or may_be_differentiated())
        if not (is_needed and self._handles_layers()):
            return func(*args, **kwargs)
        if not _PLAIN_TYPES.issuperset(types) and _has_other_handler(args, kwargs):
            return NotImplemented
        if func in REWRITTEN:
            result = run_inside(self, REWRITTEN[func], *args, **kwargs)
            return func(*args, **kwargs) if result is NotImplemented else result
        if torch.is_grad_enabled():
            self.reach_reruns()
        return call_exactly(ENTRIES_OF[func], func, args, kwargs, self.is_in_graph)

    def _handles_layers(self) -> bool:
        """Only the outermost mode does, so that a rerun under fewer of them saves the same."""
        return self.is_on() and not any(
            isinstance(mode, ExactLayers) and mode.is_on() for mode in function_modes()
        )

    def _call_in_graph(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # Dynamo performs an import that it traces, so it need not be loaded any earlier.
        from ..._torch_internals.trace_time import run_while_tracing
        from ..._tracing.dynamo_registration import LEAVES
        from .as_written import call_as_written

        path = run_while_tracing(path_of_collective, func)
        # The last call is traced, so that an ordinary step's graph is guarded against tangents.
        if path is not None and (run_while_tracing(is_beyond_autograd) or forward_mode_active()):
            return LEAVES[COLLECTIVE_LEAF](path, *args, **kwargs)
        position = run_while_tracing(_position_of, func)
        if position is None or not self.is_on() or kwargs.get("distance_function") is not None:
            return call_as_written(self, func, args, kwargs)
        return LEAVES[_LEAF](position, *args, **kwargs)


class _InGraph(ExactLayers):
    is_in_graph = True

    def is_on(self) -> bool:
        return True


def _position_of(function: object) -> int | None:
    return _POSITIONS.get(id(function))


def exact_layer(position: int, /, *args: Any, **kwargs: Any) -> Any:
    """One node to Dynamo, which would drop a Function's rules, and cannot see the transforms."""
    return run_outside(OurMode, run_inside, _InGraph(), _SPELLINGS[position], *args, **kwargs)


_LEAF = len(dynamo_leaves.LEAVES)
dynamo_leaves.LEAVES.append(exact_layer)


class OurSdpa(ExactLayers, Rerouting):
    def __init__(self) -> None:
        ExactLayers.__init__(self)
        self.reroute()

    def is_on(self) -> bool:
        return this_thread.settings.sdpa is not None

    def _call(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        ours: Callable[..., Any]
        if (
            func is torch_sdpa or func is _sdpa_operator or func is _sdpa_overload
        ) and self.is_on():
            ours, dropout_position = scaled_dot_product_attention, _SDPA_DROPOUT_POSITION
        elif func is _torch_multi_head_attention and self.is_on():
            if _argument(args, kwargs, _NEED_WEIGHTS_POSITION, "need_weights", True):
                if is_context_parallel():
                    raise NotImplementedError(_NEED_WEIGHTS_OF_ALL_RANKS)
                warn_of_bypass(_NEED_WEIGHTS)
                return ExactLayers._call(self, func, types, args, kwargs)
            if _has_other_handler(args, kwargs):
                return NotImplemented
            ours, dropout_position = _multi_head_attention, _DROPOUT_POSITION
        else:
            return ExactLayers._call(self, func, types, args, kwargs)
        if not is_dynamo_compiling():
            self.reach_reruns(bool(_argument(args, kwargs, dropout_position, "dropout_p", 0.0)))
        return ours(*args, **kwargs)


# Or it would be compiled anew for each torch call in a frame that Dynamo skips, such as DDP's.
never_a_frame_of_its_own(ExactLayers.__torch_function__)


def _has_other_handler(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """A subclass or a proxy knows only torch's own function, so it has its turn first."""
    values = [*args, *kwargs.values()]
    return bool(overriding(values) or tensor_likes(values))


def _argument(
    args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str, default: object
) -> Any:
    return args[position] if len(args) > position else kwargs.get(name, default)
