"""The current tile's operands as batched matrices, its scratch memory, and its results.

Query-side matrices are (n, rows, dim) and key-side ones (n, keys, dim), where n counts the tile's
batch rows times kv heads. The query heads that share a kv head are stacked along `rows`, so k and v
are never repeated.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..._problem import Results, present
from .. import dropout_hash
from ..long_sums import MOST_ADDITIONS, sum_dtype
from ..pairs import EVERYTHING, cut
from .tiles import Tile
from .visibility import Visibility


class Workspace:
    # For the current tile, by jet term; None is zero.
    q: list[Tensor | None]
    k: list[Tensor | None]
    v: list[Tensor | None]
    dout: list[Tensor | None]
    dlse: list[Tensor | None]  # (n, rows, 1)
    tile: Tile

    def __init__(self, visibility: Visibility) -> None:
        self.visibility, self.dtype = visibility, visibility.dtype
        self.problem = problem = visibility.cleaned()
        self.scale, self.softcap = problem.scale, problem.options.softcap
        self.group = problem.q.shape[2] // problem.k.shape[2]
        self.scores_per_head = self.group * visibility.largest_block
        self.results = problem.blank_results()
        self.needs_q, self.needs_k, self.needs_v = (name in problem.needs for name in "qkv")
        self.needs_scores = bool(problem.needs - {"v"})
        self._dtypes = {name: result.dtype for name, result in self.results.items()}
        for name in problem.needs.difference("qkv"):
            dtype = sum_dtype(problem, name, visibility.block_rows)
            self.results[name] = self.results[name].to(dtype)
        self._hashes = dropout_hash.hashes(problem) if problem.options.dropout_p else None
        self._memory: dict[str, Tensor] = {}

    def visit(self, batch: slice, kv_heads: slice) -> Iterator[None]:
        """Load each live tile of these batch rows and kv heads in turn."""
        problem = self.problem
        heads = slice(kv_heads.start * self.group, kv_heads.stop * self.group)
        self._outer = batch.stop - batch.start, heads.stop - heads.start
        self._count = count = self._outer[0] * (kv_heads.stop - kv_heads.start)

        def key_matrices(tensor: Tensor | None) -> Tensor | None:
            if tensor is None:
                return None
            part = tensor[batch, :, kv_heads].transpose(1, 2)
            return part.to(self.dtype).reshape(count, *part.shape[2:]).contiguous()

        keys = [key_matrices(x.k) for x in problem.inputs]
        values = [key_matrices(x.v) for x in problem.inputs]
        self._sums = {
            name: torch.zeros_like(present(like))
            for name, like in (("k", keys[0]), ("v", values[0]))
            if name in problem.needs
        }
        totals: dict[str, Tensor] = {}
        for number, tile in enumerate(self.visibility.tiles(batch, heads), 1):
            if number % MOST_ADDITIONS == 0:
                for name, recent in self._sums.items():
                    totals[name] = totals[name].add_(recent) if name in totals else recent.clone()
                    recent.zero_()
            self.tile = tile
            self._rows = tile.rows.stop - tile.rows.start
            self.q = [self._row_matrices(x.q) for x in problem.inputs]
            self.k = [None if k is None else k[:, tile.keys] for k in keys]
            self.v = [None if v is None else v[:, tile.keys] for v in values]
            self.dout = [self._row_matrices(g.out) for g in problem.cotangents]
            self.dlse = [
                None if g.lse is None else g.lse[tile[:3]].reshape(count, -1, 1)
                for g in problem.cotangents
            ]
            yield
        for name, recent in self._sums.items():
            total = recent.add_(totals[name]) if totals else recent
            target = self.results[name][batch, :, kv_heads].transpose(1, 2)
            target.copy_(total.view(target.shape))

    def finish(self) -> Results:
        results, no_key = self.results, self.visibility.no_key
        for name in self.problem.needs.difference("qkv"):
            results[name] = results[name].to(self._dtypes[name])
        if not self.problem.cotangents and no_key is not None:
            results["out"].masked_fill_(no_key.mT[..., None], 0.0)
            results["lse"].masked_fill_(no_key, -torch.inf if self.problem.kind == "forward" else 0)
        return results

    def scratch(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """An uninitialised (n, rows, keys) matrix whose memory every tile reuses."""
        shape = self._count, self.group * self._rows, self.tile.width
        if name not in self._memory:  # the first chunk is the largest
            size = self._count * self.scores_per_head
            self._memory[name] = self.problem.q.new_empty(size, dtype=dtype or self.dtype)
        return self._memory[name][: math.prod(shape)].view(shape)

    def by_head(self, matrices: Tensor) -> Tensor:
        """View (n, rows, columns) as (batch, heads, rows, columns)."""
        return matrices.view(*self._outer, self._rows, matrices.shape[-1])

    def add_bias(self, scores: Tensor) -> None:
        """Add every term of the scores besides q k, and -inf at each hidden pair."""
        self.visibility.add_bias(self.by_head(scores), self.tile)

    def keep_rows_finite(self, scores: Tensor) -> None:
        """One finite score keeps the softmax of a row without a key from NaN. The row's q and
        cotangents are zero, and `finish` blanks its outputs."""
        if self.visibility.no_key is not None:
            no_key = cut(self.visibility.no_key, *self.tile[:3])
            self.by_head(scores)[..., 0].masked_fill_(no_key, 0.0)

    def has_bias_term(self, term: int) -> bool:
        x = self.problem.inputs[term]
        return x.mask is not None or x.slopes is not None

    def add_bias_term(self, scores: Tensor, term: int) -> None:
        """Add a tangent of the bias, which is linear in the mask and the slopes."""
        x, tile = self.problem.inputs[term], self.tile
        if x.mask is not None:
            self.by_head(scores).add_(self.visibility.tile_of_mask(x.mask, tile))
        if x.slopes is not None:
            slopes = x.slopes[tile.batch, 0, tile.heads, None, None]
            self.by_head(scores).addcmul_(slopes, self.visibility.distance(tile), value=-1)

    def dropout_factors(self) -> Tensor | None:
        """0 for a dropped weight and 1 / (1 - p) for a kept one."""
        if self._hashes is None:
            return None
        (rows, columns), tile, p = self._hashes, self.tile, self.problem.options.dropout_p
        bits = self.scratch("bits", torch.int32)
        torch.mul(rows[tile[:3]], columns[tile.batch, :, :, tile.keys], out=self.by_head(bits))
        return self.scratch("kept").copy_(bits.ge_(dropout_hash.threshold(p))).mul_(1 / (1 - p))

    def store_rows(self, matrices: Tensor) -> None:
        """Write out, its derivative, or dq."""
        tile = self.tile
        target = self.results["q" if self.problem.cotangents else "out"][
            tile.batch, tile.rows, tile.heads
        ]
        target.copy_(self.by_head(matrices).transpose(1, 2))

    def store_lse(self, column: Tensor) -> None:
        self.results["lse"][self.tile[:3]] = self.by_head(column).squeeze(-1)

    def add_dk(self, score_gradient: Tensor, q: Tensor) -> None:
        self._add_to_keys(self._sums["k"], score_gradient, q, self.scale)

    def add_dv(self, weights: Tensor, dout: Tensor) -> None:
        self._add_to_keys(self._sums["v"], weights, dout, 1.0)

    def add_bias_gradients(self, score_gradient: Tensor) -> None:
        tile, gradient = self.tile, self.by_head(score_gradient)
        dmask, dslopes = self.results.get("mask"), self.results.get("slopes")
        if dslopes is not None:
            # A row of the gradient sums to its lse cotangent. Using that for the distance to the
            # nearest key keeps far-away rows from magnifying the sum's rounding error.
            distance = self.visibility.distance(tile)
            nearest = distance.amin(3, keepdim=True)
            weighted = (gradient * distance.sub_(nearest)).sum(3, keepdim=True)
            if self.dlse[-1] is not None:
                weighted.addcmul_(self.by_head(self.dlse[-1]), nearest)
            dslopes[tile.batch, 0, tile.heads].sub_(weighted.sum((2, 3)))
        if dmask is None:
            return
        broadcast = [axis for axis, size in enumerate(dmask.shape) if size == 1]
        if broadcast:
            gradient = gradient.sum(broadcast, keepdim=True)
        gradient = gradient.to(dmask.dtype)
        target = cut(dmask, EVERYTHING, tile.heads, tile.rows)
        keys = EVERYTHING if dmask.shape[3] == 1 else tile.keys
        rows = self.visibility.mask_rows(dmask, tile.batch)
        if isinstance(rows, Tensor):  # several batch rows share each mask row
            sharing = len(self.problem.q) // len(dmask)
            for row, part in enumerate(gradient, tile.batch.start):
                _add_at(target[row // sharing], 2, keys, part)
        else:
            _add_at(target[rows], 3, keys, gradient)

    def _row_matrices(self, tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        tile = self.tile
        part = tensor[tile.batch, tile.rows, tile.heads].transpose(1, 2)
        return part.to(self.dtype).reshape(self._count, -1, part.shape[-1]).contiguous()

    def _add_to_keys(self, total: Tensor, weights: Tensor, rows: Tensor, factor: float) -> None:
        keys = self.tile.keys
        if isinstance(keys, Tensor):
            total.index_add_(1, keys, weights.mT @ rows, alpha=factor)
        else:
            total[:, keys].baddbmm_(weights.mT, rows, alpha=factor)


def _add_at(target: Tensor, axis: int, where: slice | Tensor, value: Tensor) -> None:
    if isinstance(where, Tensor):
        target.index_add_(axis, where, value)
    else:
        target[(EVERYTHING,) * axis + (where,)].add_(value)
