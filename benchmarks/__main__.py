"""Time flash_attn_func beside its peers, and measure peak memory."""

import argparse
import importlib.util
import json
from dataclasses import replace
from pathlib import Path

import torch

from . import (
    allocator,
    best_peer,
    exact_layers,
    fastest,
    generation,
    gpu_host_time,
    growth,
    host_time,
    kernels,
    memory,
    pinn,
    processor,
    ranks,
    report,
    rows,
    score_functions,
    small_calls,
    timing,
)
from .contest import with_peers_in_float32

IN_EACH_DTYPE = "fastest", "best-peer", "targets", "sweep", "kernels"
ONCE = "calls", "functions", "neighbours", "exact", "pinn", "ranks"
PARTS = "growth", "memory", *IN_EACH_DTYPE, *ONCE
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
CAN_PLOT = importlib.util.find_spec("matplotlib") is not None


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cpu", "cuda"), default=default_device)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--dtypes",
        nargs="+",
        choices=DTYPES,
        help=f"for the parts {', '.join(IN_EACH_DTYPE)}; by default both, or bfloat16 on a GPU",
    )
    parser.add_argument("--match", default="", help="time only the rows whose name contains this")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--output", type=Path, default=Path("results"))
    return parser.parse_args()


class Run:
    """Times rows, and writes out the results after each part."""

    def __init__(self, args):
        self.args, self.on_gpu = args, args.device == "cuda"
        hardware = torch.cuda.get_device_name() if self.on_gpu else processor.describe()
        self.setting = f"{hardware}, torch {torch.__version__}"
        self.results, self.sections = {"setting": self.setting}, [f"# {self.setting}\n"]
        print(self.sections[0], flush=True)

    def publish(self, name, data, table):
        self.results[name] = data
        self.sections.append(f"## {name}\n\n{table}\n")
        print(self.sections[-1], flush=True)
        (self.args.output / "results.json").write_text(json.dumps(self.results, indent=1))
        (self.args.output / "results.md").write_text("\n".join(self.sections))

    def lacks_products_in(self, dtype):
        return dtype == "bfloat16" and not self.on_gpu and not processor.multiplies_bfloat16()

    def time_rows(self, part, chosen, dtype, most_rounds=None):
        rounds = min(self.args.rounds, most_rounds or self.args.rounds)
        timed = [self._time(row, dtype, rounds) for row in chosen if self.args.match in row.name]
        self.publish(f"{part}, {dtype}", timed, report.timing_table(timed, with_targets=True))
        return timed

    def _time(self, row, dtype, rounds):
        allocator.return_freed_memory()  # of the row before
        if not self.on_gpu and row.target_dtype is not DTYPES[dtype]:
            row = replace(row, target=None)
        if not self.lacks_products_in(dtype):
            return timing.run_row(row, self.args.device, DTYPES[dtype], rounds)
        result = timing.run_row(with_peers_in_float32(row), "cpu", DTYPES[dtype], rounds)
        return result | {"lacking": "bfloat16 dot products"}


def measure_memory(run, dtype):
    args = run.args
    where = args.device, DTYPES[dtype]
    if "growth" in args.parts:
        pairs = growth.pairs(*where, args.rounds)
        run.publish(f"growth, {dtype}", pairs, report.growth_table(pairs))
        cases = growth.surcharges(*where, args.rounds)
        run.publish(f"one more option, {dtype}", cases, report.surcharge_table(cases))
    if "memory" in args.parts:
        points = [
            memory.measure(kind, contender, length, *where)
            for kind, contender, lengths in memory.SWEEPS
            for length in lengths
        ]
        run.publish(f"memory, {dtype}", points, report.memory_table(points))
        if CAN_PLOT:
            title = f"Causal attention, {rows.HEADS} heads of {rows.DIM}, {dtype}\n{run.setting}"
            report.plot(points, title, args.output / "scaling.png")


def time_in_each_dtype(run, dtype):
    args, on_cpu = run.args, not run.on_gpu
    if "fastest" in args.parts and on_cpu:
        run.time_rows("fastest", fastest.ROWS, dtype)
    if "best-peer" in args.parts and on_cpu:
        run.time_rows("best-peer", best_peer.TARGET_ROWS, dtype)
    if "targets" in args.parts:
        run.time_rows("targets", rows.CPU_ROWS if on_cpu else rows.GPU_ROWS, dtype)
    if "sweep" in args.parts and on_cpu:
        swept = {key: row for key, row in best_peer.SWEEP_ROWS.items() if args.match in row.name}
        timed = run.time_rows("sweep", swept.values(), dtype, most_rounds=5)
        if CAN_PLOT and timed:
            caveat = " against peers in float32" * run.lacks_products_in(dtype)
            title = f"Causal attention, heads of 64, {dtype}{caveat}\n{run.setting}"
            by_place = dict(zip(swept, timed, strict=True))
            report.plot_speed_ups(by_place, title, args.output / f"speed-up-{dtype}.png")
    if "kernels" in args.parts:
        rates = kernels.rates(args.device, DTYPES[dtype], args.match, args.rounds)
        name, ceiling = kernels.ceiling(args.device, DTYPES[dtype])
        data = {"rates": rates, "ceiling": {name: ceiling}}
        run.publish(f"kernels, {dtype}", data, report.rates_table(rates, name, ceiling))


def time_once(run, dtype):
    args, on_cpu = run.args, not run.on_gpu
    if "calls" in args.parts and on_cpu:
        groups = small_calls, generation, host_time, gpu_host_time
        timed = [row for group in groups for row in group.rows(args.match, args.rounds)]
        run.publish("calls", timed, report.timing_table(timed, with_targets=True))
    if "functions" in args.parts and on_cpu:
        run.time_rows("functions", score_functions.ROWS, dtype)
    if "neighbours" in args.parts:
        cpu_only = best_peer.NEIGHBOUR_ROWS if on_cpu else []
        run.time_rows("neighbours", rows.NEIGHBOUR_ROWS + cpu_only, dtype)
    if "exact" in args.parts:
        run.time_rows("exact", exact_layers.ROWS, "float32")
        peaks = exact_layers.peak_memory(args.device, args.match)
        run.publish("exact, peak memory", peaks, report.peaks_table(peaks))
    if "ranks" in args.parts and on_cpu:
        figures = ranks.measure(args.rounds)
        run.publish("ranks", figures, report.figures_table(figures))
    if "pinn" in args.parts:
        run.time_rows("pinn", pinn.ROWS, "float32", most_rounds=3)
        if on_cpu:
            peaks = exact_layers.peak_memory(args.device, args.match, pinn.ROWS)
            run.publish("pinn, peak memory", peaks, report.peaks_table(peaks))


def main():
    args = parse_arguments()
    torch.set_num_threads(args.threads)
    args.output.mkdir(parents=True, exist_ok=True)
    run = Run(args)
    usual_dtype = "bfloat16" if run.on_gpu else "float32"
    measure_memory(run, usual_dtype)  # first, while the allocator is as users have it
    allocator.keep_freed_memory()
    for dtype in args.dtypes or ([usual_dtype] if run.on_gpu else DTYPES):
        time_in_each_dtype(run, dtype)
    time_once(run, usual_dtype)


if __name__ == "__main__":
    main()
