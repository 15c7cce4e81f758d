"""The words of `check_derivatives`."""

from __future__ import annotations

import traceback
from dataclasses import dataclass

from .compositions import Composition
from .culprits import Culprit, users_line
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


def failure(failed: Outcomes, culprits: dict[Composition, list[Culprit]], is_curable: bool) -> str:
    lines = ["These compositions of derivatives fail:"]
    for composition, outcome in failed.items():
        lines.append(f"  {composition} {_what_happens(composition, outcome)}")
        lines += [f"    {line}" for line in _causes(outcome, culprits.get(composition, []))]
    if is_curable:
        lines.append(
            "flash_attn_func.replace_sdpa(model) cures torch's attention, norms and losses."
        )
    return "\n".join(lines)


def _causes(whole: Outcome, culprits: list[Culprit]) -> list[str]:
    if not culprits and whole.exception is not None:
        frames = list(traceback.walk_tb(whole.exception.__traceback__))
        return [f"no operation fails by itself; it was raised{users_line(reversed(frames))}"]
    if not culprits:
        return ["no operation fails by itself; look for a hook that edits a gradient"]
    operation, outcome = culprits[0]
    if operation.stops_gradients:
        lead = (
            "the operation at fault" if len(culprits) == 1 else "one of those that may be at fault"
        )
        return [f"{lead} stops the gradient: {x.operation.description}" for x in culprits]
    is_earlier = whole.verdict is Verdict.RAISES and outcome.verdict is not Verdict.RAISES
    lead = "even before that, an operation" if is_earlier else "the first operation at fault"
    return [f"{lead} {_briefly(outcome)}: {operation.description}"]


def _what_happens(composition: Composition, outcome: Outcome) -> str:
    if outcome.exception is not None:
        return f"raises {quoted(outcome.exception)}"
    if outcome.verdict is Verdict.WRONG:
        oracle = "a loop" if composition.is_mapped else "central differences"
        return f"differs from {oracle} by {outcome.error:.2%}"
    return _briefly(outcome)


def quoted(exception: Exception) -> str:
    first_line, _, _ = str(exception).partition("\n")
    return f"{type(exception).__name__}: {first_line[:_LONGEST_QUOTE]}"


def _briefly(outcome: Outcome) -> str:
    return {
        Verdict.UNSURE: "cannot be judged as a whole",
        Verdict.NOT_FINITE: "gives NaN or infinity",
        Verdict.WRONG: "gives a wrong value",
        Verdict.RAISES: "raises",
    }[outcome.verdict]
