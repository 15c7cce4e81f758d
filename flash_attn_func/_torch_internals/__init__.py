"""Every use of a private torch API. tests/torch_internals pins what each one does."""

from .engine import (
    TRANSFORM_DISPATCH_KEY,
    LeanFunction,
    backward_will_reach,
    below_autograd,
    dispatch_is_idle,
    may_be_reentrant_rerun,
    plain_tensor_ops,
)
from .tensor_ops import (
    assert_on_device,
    never_compiled,
    softmax_backward,
    version,
    view_base,
    wants_tensors,
)
from .transforms import (
    beneath_transforms,
    forward_mode_active,
    has_values,
    is_ordinary_type,
    is_transformed,
    is_vmapped,
    may_carry_derivative,
    may_carry_tangent,
    only_one_backward_in_sight,
    outside_transforms,
    transforms_active,
)

__all__ = [
    "TRANSFORM_DISPATCH_KEY",
    "LeanFunction",
    "assert_on_device",
    "backward_will_reach",
    "below_autograd",
    "beneath_transforms",
    "dispatch_is_idle",
    "forward_mode_active",
    "has_values",
    "is_ordinary_type",
    "is_transformed",
    "is_vmapped",
    "may_be_reentrant_rerun",
    "may_carry_derivative",
    "may_carry_tangent",
    "never_compiled",
    "only_one_backward_in_sight",
    "outside_transforms",
    "plain_tensor_ops",
    "softmax_backward",
    "transforms_active",
    "version",
    "view_base",
    "wants_tensors",
]
