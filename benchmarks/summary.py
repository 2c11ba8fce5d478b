"""The benchmark's results as a Markdown table and as a chart: each compiler's best configuration of each case."""

import statistics

NAMES = {"tegula": "Tegula", "triton": "Triton", "tilelang": "TileLang"}
COLOURS = {"tegula": "#1f6fb2", "triton": "#e09f3e", "tilelang": "#8d99ae"}
GROUPS = ["gemm ", "attention 4"]  # Cases whose names start alike get a geometric mean, and are drawn.


def best_of(results):
    """For each case, each compiler's best result."""
    best = {}
    for result in results:
        found = best.setdefault(result["case"], {})
        if result.get("ratio", 0) >= found.get(result["compiler"], {}).get("ratio", 0):
            found[result["compiler"]] = result
    return best


def compilers_in(best):
    return [name for name in NAMES if any(name in found for found in best.values())]


def configuration_cells(config):
    tile = "x".join(str(size) for name, size in config.items() if name.startswith("block_"))
    return [tile, str(config.get("stages", "")), str(config.get("threads", ""))]


def table(results):
    best = best_of(results)
    compilers = compilers_in(best)
    rows = [["Case", "Peer", *map(NAMES.get, compilers), "TFLOP/s", "Tile", "Stages", "Threads"]]
    rows.append(["---"] * len(rows[0]))
    for case, found in best.items():
        first = next(iter(found.values()))
        ratios = [found.get(name, {"ratio": None}).get("ratio", "failed") for name in compilers]
        cells = [f"{ratio:.2f}" if isinstance(ratio, float) else ratio or "" for ratio in ratios]
        rate = f"{first['flop'] / first['seconds'] * 1e-12:.0f}" if first.get("flop") else ""
        rows.append([case, first["peer"], *cells, rate, *configuration_cells(first["config"])])
    for group in GROUPS:
        members = [found for case, found in best.items() if case.startswith(group)]
        columns = [[found.get(name, {}).get("ratio") for found in members] for name in compilers]
        if len(members) > 1:
            means = [f"**{statistics.geometric_mean(column):.2f}**" if all(column) else "" for column in columns]
            rows.append([f"**{group.split()[0]}, geometric mean of {len(members)}**", "", *means, "", "", "", ""])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def draw(results, path):
    from matplotlib.figure import Figure

    best = {case: found for case, found in best_of(results).items() if case.startswith(tuple(GROUPS))}
    compilers = compilers_in(best)
    figure = Figure(figsize=(8, 1.2 + 0.36 * len(best)), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / len(compilers)
    for place, name in enumerate(compilers):
        ratios = [found.get(name, {}).get("ratio", 0) for found in best.values()]
        rows = [row - 0.4 + (place + 0.5) * height for row in range(len(best))]
        axes.barh(rows, ratios, height, label=NAMES[name], color=COLOURS[name])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(best)), list(best))
    axes.set_ylim(len(best) - 0.5, -0.5)
    axes.set_xlabel(f"Speed over cuBLAS or cuDNN ({results[0]['machine'].split(',')[0]}, fp16)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(compilers), frameon=False)
    figure.savefig(path, dpi=100)
