"""The rotary embedding by its definition."""

import torch


def tables(positions, columns, dtype, device="cpu"):
    angles = torch.arange(positions)[:, None] * 0.7 ** torch.arange(columns, dtype=torch.float64)
    return angles.cos().to(device, dtype), angles.sin().to(device, dtype)


def rotated(x, cos, sin, positions, interleaved):
    """Each pair of features of x, (..., heads, dim), is a complex number, turned in float64."""
    half, result = cos.shape[1], x.to(torch.float64, copy=True)
    real = torch.arange(half) * (2 if interleaved else 1)
    imaginary = real + (1 if interleaved else half)
    turn = torch.complex(cos.double(), sin.double())[positions].unsqueeze(-2)
    turned = torch.complex(result[..., real], result[..., imaginary]) * turn
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result.to(x.dtype)
