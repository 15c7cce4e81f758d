"""One program with every operation in it. `make lint` compiles the C++ that this file prints."""

import torch

from flash_attn_func._backends.native_cpu.formulas import source_of
from flash_attn_func._mods.program import OPERATIONS, Graph, Node, Program, apply, where
from flash_attn_func._mods.program.stage import derive_stage

CASES = [(op, kinds) for op, operation in OPERATIONS.items() for kinds in operation.signatures]
# The program's captured tensors: operands by (position, query), and results by (head, query).
OPERANDS = {"bool": 0, "int": 1, "float": 2, "double": 3}
EXPECTED = {"int": 4, "float": 5, "double": 6}


def _load(graph, tensor, kind, *indices):
    return graph.add(Node("load", kind, tuple(index.place for index in indices), (tensor, 0)))


def errors_program():
    """Head h's score is the relative error of case h."""
    graph = Graph()
    head, query = graph.leaf("head", "int"), graph.leaf("query", "int")
    expected = {kind: _load(graph, tensor, kind, head, query) for kind, tensor in EXPECTED.items()}
    results = dict(expected)
    for number, (op, kinds) in enumerate(CASES):
        operands = [
            _load(graph, OPERANDS[kind], kind, graph.literal(position), query)
            for position, kind in enumerate(kinds)
        ]
        result = apply(op, *operands)
        result = apply("to_int", result) if result.kind == "bool" else result
        results[result.kind] = where(apply("equal", head, number), result, results[result.kind])
    score = sum(_error(results[kind], expected[kind]) for kind in EXPECTED)
    return Program(tuple(graph.nodes), score.place, None)


def _error(result, expected):
    is_same = apply("equal", result, expected)
    if not result.is_floating:
        return where(is_same, 0.0, result.graph.literal(1.0))
    is_same |= apply("not_equal", result, result) & apply("not_equal", expected, expected)
    error = where(is_same, 0.0, (result - expected) / expected)
    return error if error.kind == "float" else apply("to_float", error)


def _with_a_mask_and_a_score(program):
    graph = Graph(program.nodes)
    query, key = graph.leaf("query", "int"), graph.leaf("key", "int")
    loads = {kind: _load(graph, tensor, kind, query, key) for kind, tensor in OPERANDS.items()}
    mask = loads["bool"] & (loads["int"] > 0) & (loads["float"] > 0) & (loads["double"] > 0)
    score = graph.leaf("score", "float", 0) * graph.add(program.nodes[program.score])
    score += loads["float"] + _load(graph, OPERANDS["float"], "float", key, key)
    return Program(tuple(graph.nodes), score.place, mask.place)


if __name__ == "__main__":
    text = _with_a_mask_and_a_score(errors_program()).text()
    stage = derive_stage(text, 1, frozenset(), frozenset({OPERANDS["float"], OPERANDS["double"]}))
    stored = "bool int8 bfloat16 float64 int64 float16 float32"
    dtypes = tuple((n, 0, getattr(torch, name)) for n, name in enumerate(stored.split()))
    print(source_of(stage, dtypes))
