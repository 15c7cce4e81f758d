"""Attention in the tensor operations that both of torch's ONNX exporters translate.

A graph outlives its example's sizes, so nothing here reads a value or turns a size into an int.
A size is a SymInt under the dynamo exporter, and a 0-d tensor under the TorchScript one.
"""

from .attention import run_in_plain_ops
from .checks import in_range

__all__ = ["in_range", "run_in_plain_ops"]
