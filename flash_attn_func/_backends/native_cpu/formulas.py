"""A stage as C++, for csrc/program_stage.h. Every name comes from a table here, and all else is a
number, so no text of a saved program reaches the compiler."""

from __future__ import annotations

from functools import lru_cache

import torch

from ..._mods.program import FLOATING, OPERATIONS, Node, Stage
from .routines import Effect, Routine, Routines

_SOURCE = """\
#include "program_stage.h"

namespace program {{
namespace {{

struct Formulas {{
{members}
}};

}}  // namespace
}}  // namespace program

Program* make_program(const Call& call, const Unit& unit, const Block& block, Index rows,
                      Index columns) {{
  return new program::Stage<program::Formulas>(call, unit, block, rows, columns);
}}
"""
_AT = "[[maybe_unused]] const Place& at"
_SIGNATURES = {
    **dict.fromkeys(("visible", "fault"), f"Bools {{}}({_AT})"),
    **dict.fromkeys(
        ("modify", "pull_back"), f"void {{}}({_AT}, [[maybe_unused]] const Pairs& pairs)"
    ),
    "bound": f"Verdicts {{}}({_AT}, [[maybe_unused]] const Rectangles& rectangles)",
}
_SCALARS = {"bool": "Index", "int": "Index", "float": "Real", "double": "double"}
_STORED = {
    torch.bool: "uint8_t",
    torch.uint8: "uint8_t",
    **{getattr(torch, f"int{bits}"): f"int{bits}_t" for bits in (8, 16, 32, 64)},
    torch.float16: "Float16",
    torch.bfloat16: "Bfloat16",
    torch.float32: "float",
    torch.float64: "double",
}

# {0}, {1} and {2} are a node's constants.
_TENSOR = "at.tensors[{0}][{1}]"
_BOX = _TENSOR + ", {{{operands}}}"
_EXPRESSIONS = {
    **{op: f"op::{op}({{operands}})" for op in OPERATIONS},
    **{op: f"op::bit_{op}({{operands}})" for op in ("and", "or", "xor", "not")},
    **{op: f"all(at.{op})" for op in ("batch", "head")},
    **{op: f"rectangles.{op}" for op in ("query_low", "query_high", "key_low", "key_high")},
    **{f"box_{field}": f"{{operands}}.{field}" for field in ("low", "high", "is_known")},
    "query": "at.queries",
    "key": "at.keys",
    "score": "pairs.score({0})",
    "d_score": "pairs.d_score({0})",
    "weight": "pairs.weight()",
    "size": "at.tensors[{0}][0].size({1})",
    "offset": _TENSOR + ".offset({2}, {operands})",
    "element": _TENSOR + ".elements<{scalar}, Stored{0}_{1}>({operands})",
    "box": "at.scanner->extremes<{scalar}, Stored{0}_{1}>(" + _BOX + ", at.scan_limit)",
}
_STATEMENTS = {
    "return": "return {values};",
    "judge": "return {{{values}}};",
    "set_score": "pairs.set_score({target}, {values});",
    "set_d_score": "pairs.set_d_score({target}, {values});",
    "set": "at.set<{scalar}>({table}, {values});",
    "clear": "at.clear({table});",
    "add": "at.add({table}, {values});",
    "scatter": "at.tensors[{target}][GRADIENT].add({values});",
}


@lru_cache(maxsize=256)
def source_of(stage: Stage, dtypes: tuple[tuple[int, int, torch.dtype], ...]) -> str:
    """`dtypes` has the position, the term and the dtype of each captured tensor or tangent."""
    routines = Routines(stage)
    tensors = [int(node.constants[0]) for node in stage.nodes if node.op in ("load", "size")]
    constants = {
        "int TENSORS": max(tensors, default=-1) + 1,
        "int TABLES": len(routines.table_axes),
        "bool HAS_MASK": stage.visible is not None,
        "bool HAS_FAULT": stage.fault is not None,
        "bool SURVEY_READS_HEAD": routines.reads("head", "visible", "fault"),
        "bool KEEPS_SCORES": routines.reads("score", "pull_back"),
    }
    members = [f"  static constexpr {name} = {int(value)};" for name, value in constants.items()]
    members += [f"  using Stored{n}_{term} = {_STORED[dtype]};" for n, term, dtype in dtypes]
    for name, routine in routines.by_name.items():
        signature = _SIGNATURES.get(name, f"void {{}}({_AT})").format(name)
        members.append(f"\n  static ALWAYS_INLINE {signature} {{")
        members += [f"    {line}" for line in _body(routines, routine)]
        members.append("  }")
    return _SOURCE.format(members="\n".join(members))


def _body(routines: Routines, routine: Routine) -> list[str]:
    """Every value is computed before any effect can overwrite what it reads."""
    lines = []
    for place in routines.places_in(routine):
        node = routines.graph.nodes[place]
        if routines.is_hoisted_from(routine, place):
            table = _table(routines, routines.tables[place])
            expression = f"at.get<{_SCALARS[node.kind]}>({table})"
        else:
            expression = _expression(routines, node)
        lines.append(f"const auto v{place} = {expression};")
    return lines + [_statement(routines, effect) for effect in routine.effects]


def _table(routines: Routines, table: int) -> str:
    return f"{routines.table_axes[table].upper()}, {table}"


def _expression(routines: Routines, node: Node) -> str:
    scalar, operands = _SCALARS[node.kind], ", ".join(f"v{place}" for place in node.operands)
    if node.op == "literal":
        return f"all({scalar}({_literal(node)}))"
    constants = [int(constant) for constant in node.constants]
    if node.op == "argument":
        return f"all({scalar}(at.{'integers' if node.kind == 'int' else 'floats'}[{constants[0]}]))"
    if node.op == "sum":
        return f"at.sum({_table(routines, constants[0])})"
    if node.op == "to_int" and routines.graph.nodes[node.operands[0]].kind == "bool":
        return f"op::bool_to_int({operands})"
    expression = _EXPRESSIONS[node.op].format(*constants, operands=operands, scalar=scalar)
    return f"{expression} != 0" if (node.op, node.kind) == ("element", "bool") else expression


def _literal(node: Node) -> str:
    (number,) = node.constants
    if node.kind in FLOATING:
        return float(number).hex()
    return str(-int(number)) if node.kind == "bool" else f"{int(number) % 2**64:#x}u"


def _statement(routines: Routines, effect: Effect) -> str:
    action, target, values = effect
    return _STATEMENTS[action].format(
        target=target,
        table=_table(routines, target) if action in ("set", "clear", "add") else None,
        scalar=_SCALARS[values[0].kind] if values else None,
        values=", ".join(f"v{value.place}" for value in values),
    )
