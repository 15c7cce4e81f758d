"""Time flash_attn_func beside its peers, and measure peak memory."""

import argparse
import importlib.util
import json
import platform
from pathlib import Path

import torch

from . import (
    best_peer,
    exact_layers,
    generation,
    gpu_host_time,
    growth,
    host_time,
    memory,
    report,
    rows,
    score_functions,
    small_calls,
    timing,
)

PARTS = (
    *("targets", "calls", "best-peer", "functions", "sweep", "neighbours", "bf16"),
    *("kernels", "growth", "memory", "exact"),
)


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cpu", "cuda"), default=default_device)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--match", default="", help="time only the rows whose name contains this")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--output", type=Path, default=Path("results"))
    return parser.parse_args()


def hardware(device, threads):
    if device == "cuda":
        return torch.cuda.get_device_name()
    return f"{platform.machine()} CPU, {torch.backends.cpu.get_cpu_capability()}, {threads} threads"


def main():
    args = parse_arguments()
    torch.set_num_threads(args.threads)
    args.output.mkdir(parents=True, exist_ok=True)
    device, on_gpu = args.device, args.device == "cuda"
    dtype = torch.bfloat16 if on_gpu else torch.float32
    setting = f"{hardware(device, args.threads)}, torch {torch.__version__}"
    can_plot = importlib.util.find_spec("matplotlib") is not None
    results, sections = {"setting": setting}, []

    def publish(name, title, data, table):
        results[name] = data
        sections.append(f"## {title}\n\n{table}\n")
        print(sections[-1], flush=True)
        (args.output / "results.json").write_text(json.dumps(results, indent=1))
        (args.output / "results.md").write_text("\n".join([f"# {setting}\n", *sections]))

    def time_rows(name, chosen, dtype, rounds=args.rounds):
        chosen = [row for row in chosen if args.match in row.name]
        timed = [timing.run_row(row, device, dtype, rounds) for row in chosen]
        has_targets = name in ("targets", "best-peer", "functions", "exact")
        publish(name, f"{name}, {dtype}", timed, report.timing_table(timed, has_targets))
        return timed

    print(f"# {setting}\n", flush=True)
    if "targets" in args.parts:
        time_rows("targets", rows.GPU_ROWS if on_gpu else rows.CPU_ROWS, dtype)
    if "calls" in args.parts and not on_gpu:
        groups = small_calls, generation, host_time, gpu_host_time
        timed = [row for group in groups for row in group.rows(args.match, args.rounds)]
        publish("calls", "calls", timed, report.timing_table(timed, with_targets=True))
    if "best-peer" in args.parts and not on_gpu:
        time_rows("best-peer", best_peer.TARGET_ROWS, dtype)
    if "functions" in args.parts and not on_gpu:
        time_rows("functions", score_functions.ROWS, dtype)
    if "sweep" in args.parts and not on_gpu:
        swept = {key: row for key, row in best_peer.SWEEP_ROWS.items() if args.match in row.name}
        timed = time_rows("sweep", swept.values(), dtype, min(args.rounds, 5))
        if can_plot:
            title = f"Causal attention, heads of 64, {dtype}; {setting}"
            by_place = dict(zip(swept, timed, strict=True))
            report.plot_speed_ups(by_place, title, args.output / "speed-up.png")
    if "neighbours" in args.parts:
        on_cpu = [] if on_gpu else best_peer.NEIGHBOUR_ROWS
        time_rows("neighbours", rows.NEIGHBOUR_ROWS + on_cpu, dtype)
    if "bf16" in args.parts and not on_gpu:  # peers are slow in bf16 on many processors
        time_rows("bf16", rows.CPU_ROWS[:4], torch.bfloat16, min(args.rounds, 3))
    if "exact" in args.parts:
        time_rows("exact", exact_layers.ROWS, torch.float32)
        peaks = exact_layers.peak_memory(device, args.match)
        publish("exact memory", "exact, peak memory", peaks, report.peaks_table(peaks))
    if "kernels" in args.parts:
        rates, peak = timing.kernel_rates(device, dtype, args.rounds), timing.ceiling(device, dtype)
        data = {"flops": rates, "ceiling": peak}
        publish("kernels", f"kernels, {dtype}", data, report.rates_table(rates, peak))
    if "growth" in args.parts:
        pairs = growth.pairs(device, dtype, args.rounds)
        publish("growth", f"growth, {dtype}", pairs, report.growth_table(pairs))
        cases = growth.surcharges(device, dtype, args.rounds)
        publish("surcharges", f"one more option, {dtype}", cases, report.surcharge_table(cases))
    if "memory" in args.parts:
        points = [
            memory.measure(kind, contender, length, device, dtype)
            for kind, contender, lengths in memory.SWEEPS
            for length in lengths
        ]
        publish("memory", f"memory, {dtype}", points, report.memory_table(points))
        if can_plot:
            title = f"Causal attention, {rows.HEADS} heads of {rows.DIM}, {dtype}; {setting}"
            report.plot(points, title, args.output / "scaling.png")


if __name__ == "__main__":
    main()
