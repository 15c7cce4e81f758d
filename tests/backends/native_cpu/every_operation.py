"""One program with every operation in it. `make lint` compiles the C++ that this file prints."""

from flash_attn_func._backends.native_cpu.formulas import source_of
from flash_attn_func._program import OPERATIONS, Graph, Node, Program, apply, where
from flash_attn_func._program.stage import derive_stage

CASES = [(op, kinds) for op, operation in OPERATIONS.items() for kinds in operation.signatures]
# The program's captured tensors: operands by (position, query), and results by (head, query).
OPERANDS = {"bool": 0, "int": 1, "float": 2}
EXPECTED = {"int": 3, "float": 4}


def _load(graph, tensor, kind, *indices):
    return graph.add(Node("load", kind, tuple(index.place for index in indices), (tensor, 0)))


def errors_program():
    """Head h's score is the relative error of case h."""
    graph = Graph()
    head, query = graph.leaf("head", "int"), graph.leaf("query", "int")
    score = graph.literal(1.0)
    for number, (op, kinds) in enumerate(CASES):
        operands = [
            _load(graph, OPERANDS[kind], kind, graph.literal(position), query)
            for position, kind in enumerate(kinds)
        ]
        result = apply(op, *operands)
        result = apply("to_int", result) if result.kind == "bool" else result
        expected = _load(graph, EXPECTED[result.kind], result.kind, head, query)
        error = where(apply("equal", result, expected), 0.0, graph.literal(1.0))
        if result.kind == "float":
            both_nan = apply("not_equal", result, result) & apply("not_equal", expected, expected)
            is_same = apply("equal", result, expected) | both_nan
            error = where(is_same, 0.0, (result - expected) / expected)
        score = where(apply("equal", head, number), error, score)
    return Program(tuple(graph.nodes), score.place, None)


def _with_a_mask_and_a_score(program):
    graph = Graph(program.nodes)
    query, key = graph.leaf("query", "int"), graph.leaf("key", "int")
    loads = {kind: _load(graph, tensor, kind, query, key) for kind, tensor in OPERANDS.items()}
    mask = loads["bool"] & (loads["int"] > 0) & (loads["float"] > 0)
    score = graph.leaf("score", "float", 0) * graph.add(program.nodes[program.score])
    score += loads["float"] + _load(graph, OPERANDS["float"], "float", key, key)
    return Program(tuple(graph.nodes), score.place, mask.place)


if __name__ == "__main__":
    text = _with_a_mask_and_a_score(errors_program()).text()
    print(source_of(derive_stage(text, 1, frozenset(), frozenset({OPERANDS["float"]}))))
