"""torch's fused layers, written out in operations whose derivatives are right at every order.

Each function has the parameters of the operator that it stands for. torch has checked the
arguments, half types arrive as float32, and autocast is off.
"""
