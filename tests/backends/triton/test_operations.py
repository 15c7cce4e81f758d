"""Each operation of a program, as Triton spells it, against its meaning."""

import pytest
import torch

from flash_attn_func._backends.triton.spellings import is_spelled
from flash_attn_func._mods.program import OPERATIONS, Graph, Node, Stage
from flash_attn_func._mods.program.graph import result_kind
from flash_attn_func._problem import Inputs, Layout, Options, Problem

_SIZES = [0, 1e-20, 1e-4, 0.1, 0.3, 0.45, 0.5, 1, 1.5, 2, 2.5, 3, 1000, 1e10, torch.inf]
_COUNTS = [0, 1, 2, 3, 7, 8, 31, 32, 63, 64, 65, 1000, 2**31, 2**40 + 1, 2**63 - 1]
_SAMPLES = {
    "float": torch.tensor([*_SIZES, *(-float(x) for x in _SIZES), 87.0, torch.nan]),
    "int": torch.tensor([*_COUNTS, *(-x for x in _COUNTS), 5, -(2**63)]),
    "bool": torch.arange(32) % 3 == 0,
}
_SAMPLES["double"] = _SAMPLES["float"].double()
_SAMPLES["double"][[5, 12]] = torch.tensor([0.5 - 2**-40, 2.0**40 + 0.5], dtype=torch.float64)
_USES = [
    (op, kinds)
    for op, operation in OPERATIONS.items()
    for kinds in operation.signatures
    if is_spelled(op, kinds[0])
]


def _evaluated(device):
    """A 32 by 32 table for each use, whose operands vary by row and by column in turn."""
    from flash_attn_func._backends.triton import captured, hooks, launch

    from .tables import tabulate

    graph = Graph([Node("query", "int"), Node("key", "int")])

    def place_of(op, kinds):
        loads = [
            Node("load", k, (n % 2,), (list(_SAMPLES).index(k), 0)) for n, k in enumerate(kinds)
        ]
        operands = tuple(graph.add(load).place for load in loads)
        return graph.add(Node(op, result_kind(op, kinds), operands)).place

    places = [place_of(*use) for use in _USES]
    numbering = hooks.Numbering()
    body = hooks.Body(Stage(tuple(graph.nodes), None, None, (), (), ()), numbering)
    floats = torch.zeros(len(_USES), 32, 32, device=device)
    tables, results = [], {"floats": floats, "doubles": floats.double(), "others": floats.long()}
    for n, place in enumerate(places):
        name = {"float": "floats", "double": "doubles"}.get(graph.nodes[place].kind, "others")
        tables.append(results[name][n])
        pointers = f"{name} + {n * 1024} + at.query * 32 + at.key"
        body.lines.append(f"tl.store({pointers}, {body.value(place)})")
    hook = hooks.device_function("tables", (*results, "at", "captured"), tuple(body.lines))
    tensors = {f"captured_{n}": x[None].to(device) for n, x in enumerate(_SAMPLES.values())}
    problem = Problem((Inputs(floats[:1], captured=tensors),), Layout(), Options())
    arguments = results | {
        "hook": hook,
        "captured": captured.read(numbering.sources(), problem, {}),
    }
    launch.run(tabulate, 1, arguments, floats.device, launch.Options(enable_fp_fusion=False))
    return [table.cpu() for table in tables]


def _is_stated(op, kinds, a, b=None, *_):
    if op == "to_int" and kinds != ("bool",):
        return a.abs() < 2**63
    if op in ("floor_divide", "remainder"):
        return b != 0
    if op == "fmod":
        return (a / b).abs().nan_to_num(0, 0) <= 2**52
    return torch.ones_like(a, dtype=torch.bool)


def _assert_meanings(device):
    for (op, kinds), actual in zip(_USES, _evaluated(device), strict=True):
        grids = [_SAMPLES[kind].expand(32, 32) for kind in kinds]
        operands = [grid if n % 2 else grid.T for n, grid in enumerate(grids)]
        expected = OPERATIONS[op].meaning(*operands).to(actual.dtype)
        is_stated, rtol, atol = _is_stated(op, kinds, *operands), 0, 0
        if actual.dtype is torch.float64:
            rtol = 2e-15
        elif actual.is_floating_point():  # a GPU's exp rounds its argument's product with log2(e)
            rtol, atol = 5e-7 if device == "cpu" else 1e-5, 1e-37
        torch.testing.assert_close(
            actual[is_stated],
            expected[is_stated],
            rtol=rtol,
            atol=atol,
            equal_nan=True,
            msg=lambda message, use=(op, kinds): f"{use}: {message}",
        )


def test_every_operation_has_its_meaning(device):
    _assert_meanings(device)


@pytest.mark.usefixtures("executor")
def test_every_compiled_operation_has_its_meaning():
    from .execution import executed

    with executed("sm90"):
        _assert_meanings("cpu")


@pytest.mark.usefixtures("compiler")
def test_every_operation_becomes_machine_code():
    from benchmarks.triton_dry_run import dry_run

    with dry_run("sm90") as launched:
        _evaluated("cpu")
    assert launched[0].asm["cubin"]
