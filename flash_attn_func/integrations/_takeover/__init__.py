"""Takes over torch's SDPA and layers in other people's code, for a block or for a model.

A torch function mode sees a call however its function was imported.
"""

from . import diffusers_parallel  # noqa: F401, which registers itself
from .public import exact_derivatives, replace_sdpa

__all__ = ["exact_derivatives", "replace_sdpa"]
