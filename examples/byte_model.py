"""A small byte-level language model and its text, shared by the examples."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from tqdm import trange

from flash_attn_func import flash_attn_qkvpacked_func

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Block(nn.Module):
    def __init__(self, width, heads, **options):
        super().__init__()
        self.heads, self.options, self.attend = heads, options, flash_attn_qkvpacked_func
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        qkv = self.qkv(x).unflatten(-1, (3, self.heads, -1))
        x = x + self.out(self.attend(qkv, **self.options).flatten(-2))
        return x + self.mlp(x)


def language_model(width=96, heads=4, layers=2):
    """ALiBi is its only sense of position."""
    slopes = 2 ** -torch.linspace(0, 5, heads, device=DEVICE)
    blocks = (Block(width, heads, causal=True, alibi_slopes=slopes) for _ in range(layers))
    head = nn.LayerNorm(width), nn.Linear(width, 256)
    return nn.Sequential(nn.Embedding(256, width), *blocks, *head).to(DEVICE)


def next_byte_loss(model, passages):
    logits = model(passages[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1), passages[:, 1:].flatten())


def read_text(path, shortest):
    """The bytes of a file, or else of the language reference that ships with Python."""
    if path is None:
        from pydoc_data.topics import topics

        data = " ".join(" ".join(topics.values()).split()).encode()
    else:
        try:
            data = Path(path).read_bytes()
        except OSError as error:
            raise SystemExit(f"cannot read --text {path}: {error.strerror}") from None
    if len(data) < shortest:
        raise SystemExit(f"--text {path} has {len(data)} bytes, and at least {shortest} are needed")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).long().to(DEVICE)


def random_passages(text, count, length):
    windows = text.unfold(0, length + 1, 1)
    return windows[torch.randint(len(windows), (count,))]


def train(model, text, steps, batch=16, length=128):
    """An ordinary training loop."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, total_iters=steps)
    progress = trange(steps, desc="training")
    for _ in progress:
        loss = next_byte_loss(model, random_passages(text, batch, length))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
