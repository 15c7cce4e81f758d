"""Random score and mask functions, and random stacks of transforms, as Hypothesis strategies."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import func

from .cases import Case, cases
from .compare import probes

TABLE = 7  # each axis of a captured tensor has this size, so any index from -7 to 6 is valid

# An expression is a number, a name, or (operation, *operands). All are finite, with modest slopes.
SMOOTH = {
    "add": (2, lambda a, b: a + b),
    "sub": (2, lambda a, b: a - b),
    "mul": (2, lambda a, b: a * b.tanh()),
    "div": (2, lambda a, b: a / (2 + b.cos())),
    "pow": (2, lambda a, b: (1.5 + a.sin()) ** b.sigmoid()),
    "exp": (1, lambda a: (-a.square()).exp()),
    "exp2": (1, lambda a: a.atan().exp2()),
    "log": (1, lambda a: (1 + a**2).log()),
    "log1p": (1, lambda a: a.erf().expm1().mul(0.5).log1p()),
    "sqrt": (1, lambda a: (a * a + 1).sqrt()),
    "gelu": (1, F.gelu),
    "softplus": (1, F.softplus),
    "detach": (1, lambda a: a * a.detach().tanh()),
}
KINKED = {
    "abs": (1, torch.abs),
    "relu": (1, F.relu),
    "clamp": (1, lambda a: a.clamp(-0.5, 0.75)),
    "maximum": (2, torch.maximum),
    "remainder": (1, lambda a: a % 1.37),
}
INTEGER = {
    "+": (2, lambda a, b: a + b),
    "-": (2, lambda a, b: a - b),
    "*": (2, lambda a, b: a * (b % 3)),
    "//": (2, lambda a, b: a // (b % 5 * 2 - 3)),
    "%": (2, lambda a, b: a % (b % 5 * 4 - 7)),
    "^": (2, lambda a, b: a ^ b),
    ">>": (2, lambda a, b: a >> (b & 3)),
    "min": (2, torch.minimum),
    "|.|": (1, torch.abs),
}
COMPARISONS = {"<": torch.lt, ">=": torch.ge, "==": torch.eq, "!=": torch.ne}
LOGIC = {"&": (2, torch.logical_and), "|": (2, lambda a, b: a | b), "~": (1, lambda a: ~a)}
_OPERATIONS = {
    **{name: function for name, (_, function) in (SMOOTH | KINKED | INTEGER | LOGIC).items()},
    **COMPARISONS,
    "where": torch.where,
}


def evaluate(expression, names):
    if isinstance(expression, str):
        return names[expression]
    if not isinstance(expression, tuple):
        return names["score" if isinstance(expression, float) else "i"] * 0 + expression
    operation, *operands = expression
    values = [evaluate(operand, names) for operand in operands]
    if operation in ("table", "vector", "ids"):
        return names[operation][tuple(value % (2 * TABLE) - TABLE for value in values)]
    if operation == "float":
        return (values[0] % 16).to(names["score"].dtype) / 8
    return _OPERATIONS[operation](*values)


def _applications(operations, operands):
    return st.one_of(
        [st.tuples(st.just(name), *[operands] * count) for name, (count, _) in operations.items()]
    )


def _recursive(leaves, operations, *others, max_leaves):
    def extend(inner):
        return st.one_of(_applications(operations, inner), *(other(inner) for other in others))

    return st.recursive(leaves, extend, max_leaves=max_leaves)


integers = _recursive(
    st.one_of(st.sampled_from(["i", "j", ("-", "i", "j"), "b", "h"]), st.integers(-9, 40)),
    INTEGER,
    lambda inner: st.tuples(st.just("ids"), inner),
    max_leaves=4,
)
conditions = _recursive(
    st.tuples(st.sampled_from(list(COMPARISONS)), integers, integers), LOGIC, max_leaves=3
)


def floats(operations):
    loads = st.one_of(
        st.tuples(st.just("table"), integers, integers), st.tuples(st.just("vector"), integers)
    )
    others = st.sampled_from(["gain", 0.25, -1.5]), st.tuples(st.just("float"), integers)
    tree = _recursive(
        st.one_of(st.just("score"), loads, *others),
        operations,
        lambda inner: st.tuples(st.just("where"), conditions, inner, inner),
        max_leaves=5,
    )
    return st.tuples(st.sampled_from(["add", "mul", "div"]), st.just("score") | tree, loads | tree)


@dataclass(frozen=True)
class ProgramCase:
    """A Case with a score_mod, a mask_mod or both. The captured floats follow its own tensors."""

    case: Case
    score: object
    mask: object
    hides_by_score: object  # a condition under which the score is -inf

    @property
    def dtype(self):
        return self.case.dtype

    def bind(self, module, **overrides):
        generator, device = torch.Generator().manual_seed(self.case.seed), self.case.device
        wide = torch.promote_types(self.dtype, torch.float32)
        shapes = {"table": (TABLE, TABLE), "vector": (TABLE,), "gain": ()}
        captured = [torch.randn(s, generator=generator).to(device, wide) for s in shapes.values()]
        ids = torch.randint(-3, 9, (TABLE,), generator=generator, dtype=torch.int32).to(device)

        def function(*tensors):
            names = dict(zip(shapes, tensors[-len(shapes) :], strict=True)) | {"ids": ids}

            def score_mod(score, b, h, i, j):
                known = names | {"score": score, "b": b, "h": h, "i": i, "j": j}
                result = evaluate(self.score, known)
                if self.hides_by_score is None:
                    return result
                return torch.where(evaluate(self.hides_by_score, known), -torch.inf, result)

            def mask_mod(b, h, i, j):
                return evaluate(self.mask, names | {"b": b, "h": h, "i": i, "j": j})

            mods = {"score_mod": self.score and score_mod, "mask_mod": self.mask and mask_mod}
            return self.case.bind(module, **mods, **overrides)[0](*tensors[: -len(shapes)])

        return function, (*self.case.bind(module)[1], *captured)

    def dropout_mask(self, backend):
        return self.case.dropout_mask(backend)


@st.composite
def program_cases(draw, **options):
    """The options are those of `cases`. Below float64, a kink could fall between the two dtypes."""
    case = draw(cases(**options))
    operations = SMOOTH | KINKED if case.dtype is torch.float64 else SMOOTH
    which = draw(st.sampled_from(["score", "score", "both", "both", "mask"]))
    score = None if which == "mask" else draw(floats(operations))
    mask = None if which == "score" else draw(conditions)
    hides = draw(conditions) if score and draw(st.integers(1, 5)) == 5 else None
    return ProgramCase(case, score, mask, hides)


def _finite(tensor):
    return tensor.masked_fill(tensor.isinf(), 0.0)


def _vjp(function, _):
    def pulled_back(*tensors):
        results, pullback = func.vjp(function, *tensors)
        return pullback(probes(results, 1))

    return pulled_back


def _jvp(function, _):
    return lambda *tensors: func.jvp(function, tensors, probes(tensors, 2))[1]


def _vmap(function, choice):
    """Maps the tensors whose bit is set, counted from the last, and always the table."""

    def mapped(*tensors):
        dims = [0 if (choice | 4) >> i & 1 else None for i in reversed(range(len(tensors)))]
        pairs = zip(tensors, dims, strict=True)
        stacked = [x if dim is None else torch.stack([x, x * 0.5]) for x, dim in pairs]
        return func.vmap(function, tuple(dims), randomness="same")(*stacked)

    return mapped


_TRANSFORMS = {"vjp": _vjp, "jvp": _jvp, "vmap": _vmap}


def stacks(depth):
    layer = st.tuples(st.sampled_from(list(_TRANSFORMS)), st.integers(0, 255))
    return st.lists(layer, max_size=depth)


def transformed(stack):
    """A derivative, as `compare.check` takes one. The innermost transform comes first."""

    def derivative(function, tensors):
        def current(*tensors):
            return tuple(map(_finite, function(*tensors)))

        for name, choice in stack:
            current = _TRANSFORMS[name](current, choice)
        return current(*(tensor.contiguous() for tensor in tensors))

    return derivative
