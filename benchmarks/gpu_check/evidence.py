"""The output folder, which is complete up to the last result whenever the run is stopped."""

import json
from collections import Counter, defaultdict
from statistics import median

from flash_attn_func._diagnostics.measure import PASSES
from flash_attn_func._diagnostics.text import columns

from ..report import timing_table


def is_problem(result):
    return result["status"].isupper()


def _title(result):
    labels = (result[name] for name in ("backend", "case", "pass") if name in result)
    return ": ".join([result["stage"], *labels])


def _cell(result):
    if result["status"] == "declined":
        return "-"
    error = f" {result['error']:.2g}" if "error" in result else ""
    return result["status"] + error + f" {result.get('served_by') or ''}".rstrip()


def _block(text):
    return f"```\n{text.rstrip()}\n```"


class Evidence:
    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.results = []
        self._lines, self._report = folder / "results.jsonl", folder / "report.md"
        self.workers_log, self.tests_log = folder / "workers.log", folder / "tests.log"
        for file in (self._lines, self.workers_log, self.tests_log):
            file.write_text("")
        self._write_report("The run has not ended.")

    def add(self, result):
        self.results.append(result)
        with self._lines.open("a") as lines:
            lines.write(json.dumps(result) + "\n")
        if result["status"] != "declined":
            self._write_report("The run has not ended.")
            print(f"{_title(result)}: {_cell(result)}", flush=True)

    def finish(self):
        """True if something was compared, and nothing went wrong."""
        counts = Counter(result["status"] for result in self.results)
        is_sound = not any(map(is_problem, self.results)) and any(
            "error" in r for r in self.results
        )
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        verdict = f"{'Passed' if is_sound else 'FAILED'}: {tally}."
        self._write_report(verdict)
        print(f"\n{self._timings()}\n\n{verdict} See {self._report}.", flush=True)
        return is_sound

    def _of(self, stage):
        return [result for result in self.results if result["stage"] == stage]

    def _write_report(self, verdict):
        problems = [r for r in self.results if is_problem(r) and r["status"] != "NOT RUN"]
        sections = {
            "Machine": "\n\n".join(_block(r["text"]) for r in self.results if "text" in r),
            "Values": self._values(),
            "Timings": self._timings(),
            "Tests": "\n\n".join(
                _block(f"{r['status']}: {r['detail']}") for r in self._of("tests")
            ),
            "Problems": "\n\n".join(
                _block(f"{_title(r)}: {_cell(r)}\n{r.get('detail', '')}") for r in problems
            ),
            "Warnings": "\n".join(
                sorted({f"- {text}" for r in self.results for text in r.get("warnings", ())})
            ),
        }
        parts = [f"## {title}\n\n{text}" for title, text in sections.items() if text]
        draft = self._report.with_suffix(".new")
        draft.write_text("\n\n".join(["# gpu-check", verdict, *parts]) + "\n")
        draft.replace(self._report)

    def _values(self):
        rows, values = defaultdict(lambda: dict.fromkeys(PASSES, "")), self._of("values")
        for result in values:
            rows[result["backend"], result["case"]][result["pass"]] = _cell(result)
        table = [(*row, *cells.values()) for row, cells in sorted(rows.items())]
        served = [row for row in table if set(row[2:]) - {"-", ""}]
        if not served:
            return ""
        notes = ["A number is the share of the allowed error that was used. '-' is not served."]
        if idle := sorted({row[0] for row in table} - {row[0] for row in served}):
            notes.append(f"These back ends served no case: {', '.join(idle)}.")
        if times := [1e3 * r["probe_seconds"] for r in values if "probe_seconds" in r]:
            notes.append(f"With the probe on, a call took a median of {median(times):.0f} ms.")
        return "\n\n".join([_block(columns([("back end", "case", *PASSES), *served])), *notes])

    def _timings(self):
        results = self._of("timings")
        timed = [result["timing"] for result in results if "timing" in result]
        missing = [f"- {r['case']}: {r['status']}" for r in results if "timing" not in r]
        table = [timing_table(timed, with_targets=True)] if timed else []
        return "\n\n".join(table + (["\n".join(missing)] if missing else []))
