"""The words of `check_derivatives`."""

from __future__ import annotations

import traceback
from dataclasses import dataclass

from .compositions import Composition
from .culprits import Culprit
from .trials import Outcome, Outcomes, Verdict

_LONGEST_QUOTE = 160


@dataclass(frozen=True, repr=False)
class DerivativeReport:
    text: str
    conclusive: bool

    def __repr__(self) -> str:
        return self.text


def summary(outcomes: Outcomes, scope: str, doubt: str) -> DerivativeReport:
    right = {x: outcome for x, outcome in outcomes.items() if outcome.verdict is Verdict.RIGHT}
    unsure = [x for x in outcomes if x not in right]
    lines = []
    if right:
        error = max(outcome.error for outcome in right.values())
        lines += [f"Right to {error:.0e}, {scope}:", *_by_order(list(right))]
    if unsure:
        lines += [f"Cannot tell, because {doubt}:", *_by_order(unsure)]
    return DerivativeReport("\n".join(lines), conclusive=not unsure)


def _by_order(compositions: list[Composition]) -> list[str]:
    rows: dict[tuple[bool, int], list[str]] = {}
    for composition in compositions:
        key = composition.is_mapped, len(composition.modes)
        rows.setdefault(key, []).append(str(composition))
    return [f"  {', '.join(row)}" for _, row in sorted(rows.items())]


def failure(failed: Outcomes, culprits: dict[Composition, Culprit], is_curable: bool) -> str:
    lines = ["These compositions of derivatives fail:"]
    for composition, outcome in failed.items():
        lines.append(f"  {composition} {_what_happens(composition, outcome)}")
        if (culprit := culprits.get(composition)) is not None:
            operation = culprit.operation
            own = "stops the gradient" if operation.stops_gradients else _briefly(culprit.outcome)
            lines.append(f"    the first operation at fault {own}: {operation.description}")
        elif outcome.exception is not None:
            frame = traceback.extract_tb(outcome.exception.__traceback__)[-1]
            lines.append(f"    raised at {frame.filename}:{frame.lineno}")
        else:
            lines.append("    no operation fails by itself; look for a hook that edits a gradient")
    if is_curable:
        lines.append(
            "flash_attn_func.replace_sdpa(model) cures torch's attention, norms and losses."
        )
    return "\n".join(lines)


def _what_happens(composition: Composition, outcome: Outcome) -> str:
    if outcome.exception is not None:
        quote = str(outcome.exception).partition("\n")[0][:_LONGEST_QUOTE]
        return f"raises {type(outcome.exception).__name__}: {quote}"
    if outcome.verdict is Verdict.WRONG:
        oracle = "a loop" if composition.is_mapped else "central differences"
        return f"differs from {oracle} by {outcome.error:.2%}"
    return _briefly(outcome)


def _briefly(outcome: Outcome) -> str:
    return {
        Verdict.UNSURE: "cannot be judged as a whole",
        Verdict.NOT_FINITE: "gives NaN or infinity",
        Verdict.WRONG: "gives a wrong value",
        Verdict.RAISES: "raises",
    }[outcome.verdict]
