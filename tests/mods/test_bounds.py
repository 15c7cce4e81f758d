"""Bounds on a condition hold at every pair of a rectangle, and settle the usual masks."""

import itertools
import math
import random

import pytest
import torch

from flash_attn_func._mods.callables import record
from flash_attn_func._mods.callables.translation import translate
from flash_attn_func._mods.program import (
    OPERATIONS,
    Graph,
    Node,
    Value,
    apply,
    needed,
    read_program,
)
from flash_attn_func._mods.program.bounds import bound

DTYPES = {"bool": torch.bool, "int": torch.int64, "float": torch.float32, "double": torch.float64}


def _box(tensor, corners):
    """(low, high, is_known), for one rectangle."""
    ranges = [(int(a), int(b)) for a, b in zip(corners[::2], corners[1::2], strict=True)]
    if not all(-n <= a <= b < n for (a, b), n in zip(ranges, tensor.shape, strict=True)):
        return torch.tensor(3), torch.tensor(-3), torch.tensor(False)
    elements = tensor[torch.meshgrid([torch.arange(a, b + 1) for a, b in ranges], indexing="ij")]
    return elements.min(), elements.max(), ~elements.isnan().any()


def evaluate(results, queries, keys, numbers, tensors):
    nodes, values = results[0].graph.nodes, {}
    leaves = {"query": torch.tensor(queries)[:, None], "key": torch.tensor(keys)}
    leaves |= {"query_low": queries[0], "query_high": queries[-1], "head": 1}
    leaves |= {"key_low": keys[0], "key_high": keys[-1]}
    for place in needed(nodes, [result.place for result in results]):
        op, kind, places, constants = nodes[place]
        operands = [values[x] for x in places]
        if op == "box":
            values[place] = _box(tensors[constants[0]], operands)
            continue
        if op in OPERATIONS:
            value = OPERATIONS[op].meaning(*torch.broadcast_tensors(*operands))
        elif op == "load":
            tensor = tensors[constants[0]]
            value = tensor[tuple(x % n for x, n in zip(operands, tensor.shape, strict=True))]
        elif op.startswith("box_"):
            value = operands[0][("box_low", "box_high", "box_is_known").index(op)]
        elif op == "argument":
            value = numbers[kind][constants[0]]
        else:
            value = constants[0] if op == "literal" else leaves[op]
        values[place] = torch.as_tensor(value).to(DTYPES[kind])
    return [values[result.place] for result in results]


NUMBERS = {
    "int": [0, 1, -1, 2, 3, 7, -5, 16, 63, 2**31, 2**32 - 1, 2**61, 2**63 - 1, -(2**63)],
    "float": [0.0, 0.1, -1.5, 2.0, 7.0, 1e-30, 1e30, math.inf, -math.inf, math.nan],
}
NUMBERS["double"] = [*NUMBERS["float"], 1.7e9 + 5, 1e300]
# An elementary function has no bounds, so one stands for all.
SIGNATURES = [
    (op, kinds)
    for op, operation in OPERATIONS.items()
    for kinds in operation.signatures
    if kinds not in (("float",), ("double",))
    or operation.tangent is None
    or op.startswith(("negate", "abs", "sqrt", "sin", "to_", "round_to_"))
]


def random_conditions(draw):
    """Each operation in turn, on earlier values, and then comparisons of its result."""
    graph = Graph()
    query, key = graph.leaf("query", "int"), graph.leaf("key", "int")
    varying = {"int": [query, key, query - key], "bool": [query >= key]}
    varying |= {k: [apply(f"to_{k}", x) for x in varying["int"]] for k in ("float", "double")}
    for tensor, kind in enumerate(DTYPES):
        index = draw.choice(varying["int"][:3])
        varying[kind].append(graph.add(Node("load", kind, (index.place,), (tensor, 0))))

    def operand(kind, share_of_numbers):
        if kind != "bool" and draw.random() < share_of_numbers:
            return graph.leaf("argument", kind, draw.randrange(len(NUMBERS[kind])))
        return draw.choice(varying[kind])

    conditions = []
    for op, kinds in draw.sample(SIGNATURES, 12):
        value = apply(op, *(operand(kind, 0.6 if i else 0.1) for i, kind in enumerate(kinds)))
        varying[value.kind].append(value)
        conditions.append(value if value.kind == "bool" else value < operand(value.kind, 0.8))
    return conditions


def test_bounds_hold_at_every_pair():
    draw, settled = random.Random(0), 0
    floats = torch.arange(40.0).index_fill(0, torch.tensor(13), math.nan)
    tensors = torch.arange(40) % 20 < 10, torch.arange(40) // 6 - 3, floats, floats.double() + 1.7e9
    for _ in range(250):
        conditions = random_conditions(draw)
        truths = [end for truth in bound(conditions) for end in truth]
        starts = draw.randrange(40), draw.randrange(40)
        rectangle = [range(start, start + draw.choice([1, 2, 9])) for start in starts]
        exact = evaluate(conditions, *rectangle, NUMBERS, tensors)
        ends = evaluate(truths, *rectangle, NUMBERS, tensors)
        for holds, may, must in zip(exact, ends[::2], ends[1::2], strict=True):
            assert may or not holds.any()
            assert holds.all() or not must
            settled += bool(must or not may)
    assert settled > 1000


IDS = torch.arange(64, dtype=torch.int32) // 24
BLOCKS = torch.arange(16).view(4, 4) % 3 == 0
MASKS = {
    "a window": lambda b, h, i, j: (i >= j) & (i - j <= 20),
    "a window by head": lambda b, h, i, j: (i - j).abs() < 9.5 * 2.0**h,
    "a prefix": lambda b, h, i, j: torch.where(j < 16, True, i >= j),
    "documents": lambda b, h, i, j: IDS[i] - IDS[j] == 0,
    "blocks": lambda b, h, i, j: BLOCKS[i // 16, j // 16],
    "a neighbourhood": lambda b, h, i, j: (
        (((i // 16).clamp(1, 2) - j // 16).abs() <= 1) & ((i % 16 - j % 16).abs() <= 0)
    ),
}


@pytest.mark.parametrize("name", MASKS)
def test_bounds_settle_every_tile_that_is_uniform(name):
    recording = record(None, MASKS[name], torch.zeros(1))
    translation = translate(recording.steps, recording.results, torch.float32, torch.float32)
    program = read_program(translation.text)
    visible = Value(Graph(program.nodes), program.mask)
    (truth,) = bound([visible])
    numbers = {"int": recording.integers, "float": recording.floats}
    tensors = [recording.tensors[source] for source in translation.tensors]
    for tile in itertools.product([range(x, x + 8) for x in range(0, 64, 8)], repeat=2):
        holds, may, must = evaluate([visible, *truth], *tile, numbers, tensors)
        assert (may, must) == (holds.any(), holds.all())
