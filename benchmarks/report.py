"""Results as Markdown tables and a plot."""

_WORK_TITLES = {"step": "training step", "hvp": "Hessian-vector product"}
_COLOURS = {"ours": "tab:blue", "fused SDPA": "tab:green", "math SDPA": "tab:red"}


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _ratio(ratio):
    return f"{ratio:.2f}x its time" + f" ({1 / ratio:.2f}x faster)" * (ratio < 0.8)


def _verdict(result, ratio):
    target = result["target"]
    outcome = "met" if ratio <= target else "MISSED"
    if "lacking" in result:
        outcome = f"unmeasured, as it presumes {result['lacking']}"
    return f"at most {target:.2f}x: {outcome}"


def timing_table(results, with_targets):
    rows = []
    for result in results:
        is_judged = with_targets and result["target"] is not None
        for peer, seconds in result["peers"].items():
            ratio = result["seconds"] / seconds
            verdict = _verdict(result, ratio) if is_judged else ""
            times = [f"{1e3 * t:.4g}" for t in (result["seconds"], seconds)]
            rows.append([result["work"], peer, *times, _ratio(ratio), verdict])
            is_judged = False
    return _table(["work", "peer", "ours, ms", "peer, ms", "ours is", "target"], rows)


def rates_table(rates, ceiling_name, ceiling):
    rows = []
    for rate in rates:
        share, target = rate["flops"] / ceiling, rate["target"]
        verdict = target and f"{target:.0%}: {'met' if share >= target else 'MISSED'}"
        rows.append([rate["work"], f"{rate['flops'] / 1e9:.0f}", f"{share:.0%}", verdict or ""])
    return _table(["pass", "GFLOP/s", f"of {ceiling / 1e9:.0f}, by {ceiling_name}", "target"], rows)


def figures_table(rows):
    return _table(["measure", "figure", "target"], rows)


def peaks_table(peaks):
    rows = [
        [work, f"{ours / 2**20:.1f}", f"{peer / 2**20:.1f}", f"{ours / peer:.3f}"]
        for work, (ours, peer) in peaks.items()
    ]
    return _table(["work", "ours, MiB", "peer, MiB", "ratio"], rows)


def memory_table(points):
    rows = [
        [
            p["work"],
            p["contender"],
            str(p["length"]),
            f"{p['mebibytes']:.0f}",
            f"{p['seconds']:.3g}",
        ]
        for p in points
    ]
    return _table(["work", "contender", "tokens", "added MiB", "seconds"], rows)


def _cost(measured):
    return [f"{1e3 * measured['seconds']:.4g}", f"{measured['mebibytes']:.0f}"]


def growth_table(results):
    rows = []
    for result in results:
        small, large = result["sizes"]
        growth = [f"{large[key] / small[key]:.1f}x" for key in ("visible_pairs", "seconds")]
        rows.append([result["options"], *_cost(small), *_cost(large), *growth])
    sizes = [size["tokens"] for size in results[0]["sizes"]]
    costs = [f"{unit} at {tokens}" for tokens in sizes for unit in ("ms", "added MiB")]
    return _table(["options", *costs, "visible pairs grow", "time grows"], rows)


def surcharge_table(cases):
    rows = []
    for case in cases:
        ratio = case["with"]["seconds"] / case["without"]["seconds"]
        rows.append([case["case"], *_cost(case["with"]), *_cost(case["without"]), f"{ratio:.2f}x"])
    return _table(["option", "ms", "added MiB", "ms without", "MiB without", "time ratio"], rows)


def plot(points, title, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    figure.suptitle(title, fontsize=10, wrap=True)
    panels = figure.subplots(1, 2)
    measures = {"seconds": "time, s", "mebibytes": "added peak memory, MiB"}
    for axes, (measure, label) in zip(panels, measures.items(), strict=True):
        for (kind, kind_title), style in zip(_WORK_TITLES.items(), ("--o", "-s"), strict=True):
            for contender, colour in _COLOURS.items():
                line = [p for p in points if (p["work"], p["contender"]) == (kind, contender)]
                if line:
                    x, y = [p["length"] for p in line], [p[measure] for p in line]
                    axes.loglog(x, y, style, color=colour, ms=4, label=f"{kind_title}, {contender}")
        lengths = sorted({p["length"] for p in points if p["work"] == "hvp"})
        axes.set_xticks(lengths, map(str, lengths))
        axes.set_xticks([], minor=True)
        axes.set(xlabel="tokens", ylabel=label)
        axes.grid(alpha=0.3)
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, fontsize=8
    )
    figure.savefig(path, dpi=110)


def plot_speed_ups(results, title, path):
    """`results` are by (work, tokens)."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for kind in dict.fromkeys(kind for kind, _ in results):
        line = {tokens: result for (work, tokens), result in results.items() if work == kind}
        speed_ups = [min(r["peers"].values()) / r["seconds"] for r in line.values()]
        axes.semilogx(list(line), speed_ups, "-o", ms=4, label=kind)
    axes.axhline(1, color="black", lw=0.8)
    lengths = sorted({tokens for _, tokens in results})
    axes.set_xticks(lengths, map(str, lengths))
    axes.set_xticks([], minor=True)
    axes.set(xlabel="tokens", ylabel="speed-up over the fastest peer", ylim=(0, None))
    axes.set_title(title, fontsize=8, wrap=True)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)
