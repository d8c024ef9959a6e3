"""The results as text for the terminal, and as tables and a chart for the manual."""

import json
from statistics import median, quantiles

GENERATED = ".. Written by tests/benchmarks/run.py from results.json.\n"


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.{1 if abs(value) >= 10 else 2}f}"


def middle_half(samples):
    if len(samples) < 2:
        return samples[0], samples[0]
    low, _, high = quantiles(samples, n=4, method="inclusive")
    return low, high


def figures(table):
    """Yields each contender's name, median, spread and number of samples, as text."""
    for name, samples in table["samples"].items():
        spread = " to ".join(map(number, middle_half(samples))) if len(samples) > 1 else ""
        yield name, f"{number(median(samples))} {table['unit']}", spread, str(len(samples))


def verdicts(table):
    """Yields each ratio's label, value, target and whether that is met, as text."""
    for ratio in table["ratios"]:
        value = median(table["samples"][ratio["of"]])
        if ratio["to"]:
            value /= median(table["samples"][ratio["to"]])
        target, met = "", None
        if ratio["at_most"] is not None:
            target, met = f"at most {ratio['at_most']}", value <= ratio["at_most"]
        elif ratio["at_least"] is not None:
            target, met = f"at least {ratio['at_least']}", value >= ratio["at_least"]
        yield ratio["label"], number(value), target, {None: "", True: "met", False: "missed"}[met]


def machine_line(machine):
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    absent = f" Not installed: {', '.join(machine['absent'])}." if machine["absent"] else ""
    return (
        f"Measured on {machine['date']}: {machine['cores']} cores of {machine['cpu']}, "
        f"{machine['memory_gib']} GiB of memory, {machine['file_system']}; {versions}.{absent}"
    )


def as_text(results):
    lines = [machine_line(results["machine"])]
    for table in results["tables"]:
        lines += ["", table["title"]]
        for name, middle, spread, count in figures(table):
            lines.append(f"  {name:<48}{middle:>18}  {spread:<16} n={count}")
        for label, value, target, met in verdicts(table):
            lines.append(f"  = {label:<46}{value:>18}  {target:<16} {met}".rstrip())
    return "\n".join(lines)


def write_json(results, path):
    rounded = json.loads(json.dumps(results), parse_float=lambda text: round(float(text), 3))
    path.write_text(json.dumps(rounded) + "\n")


def with_recorded(results, docs, rows):
    """Adds the manual's samples of the rows that were not run. They keep their dates."""
    path, tables = docs / "performance/results.json", list(results["tables"])
    if path.exists():
        recorded, fresh = json.loads(path.read_text()), {table["row"] for table in tables}
        kept = [table for table in recorded["tables"] if table["row"] in set(rows) - fresh]
        tables += [{"date": recorded["machine"]["date"], **table} for table in kept]
    return {**results, "tables": sorted(tables, key=lambda table: rows.index(table["row"]))}


def write_docs(results, docs):
    folder = docs / "performance"
    for each in (folder, docs / "images"):
        each.mkdir(parents=True, exist_ok=True)
    write_json(results, folder / "results.json")
    tables = json.loads((folder / "results.json").read_text())["tables"]  # As rounded there.
    (folder / "costs.inc").write_text(f"{GENERATED}\n{_costs_table(tables)}", "utf8")
    _draw(tables, docs / "images" / "performance.svg")
    for table in tables:
        if table.get("date", results["machine"]["date"]) != results["machine"]["date"]:
            table["title"] += f" (measured on {table['date']})"
    judged = [table for table in tables if table["ratios"]]
    ratios = _list_table(["Ratio of medians", "Measured", "Target", ""], judged, verdicts)
    machine = machine_line(results["machine"])
    (folder / "ratios.inc").write_text(f"{GENERATED}\n{machine}\n\n{ratios}", "utf8")
    medians = _list_table(["Contender", "Median", "Middle half", "Rounds"], tables, figures)
    (folder / "medians.inc").write_text(f"{GENERATED}\n{medians}", "utf8")


def _costs_table(tables):
    """Puts each state's pause, lost work and resume side by side."""
    cells = {}
    for table in tables:
        if "pays" in table:
            state, column = table["pays"]
            for name, figure, *_ in figures(table):
                cells.setdefault(state, {}).setdefault(name, {})[column] = figure

    def rows_of(state):
        for name, paid in cells[state["title"]].items():
            if "pause" in paid:
                yield name, *(paid.get(column, "") for column in ("kill", "pause", "resume"))

    header = ["", "Work lost to a kill", "Pause for each save", "Time to resume"]
    return _list_table(header, [{"title": state} for state in cells], rows_of)


def _list_table(header, tables, rows_of):
    rows = [header]
    for table in tables:
        rows += [[f"**{table['title']}**", "", "", ""], *rows_of(table)]
    lines = [".. csv-table::", "   :header-rows: 1", "   :widths: 52 16 20 12", ""]
    lines += ["   " + ", ".join(f'"{cell}"' for cell in row) for row in rows]
    return "\n".join(lines) + "\n"


def _draw(tables, path):
    import matplotlib
    from matplotlib.figure import Figure

    firsts = {table["row"]: table for table in reversed(tables)}
    shown = [firsts[row] for row in ("save", "pause", "load") if row in firsts]
    if not shown:
        return
    heights = [len(table["samples"]) + 1 for table in shown]
    figure = Figure(figsize=(9, 0.27 * sum(heights) + 0.5 * len(shown)), layout="constrained")
    grid = figure.subplots(len(shown), squeeze=False, gridspec_kw={"height_ratios": heights})
    for axes, table in zip(grid[:, 0], shown):
        timed = table["unit"] == "ms"
        bars = sorted(((median(s), name) for name, s in table["samples"].items()), reverse=timed)
        # Bars that would dwarf the rest are cut off; their labels give the whole figure.
        longest = max(value for value, _ in bars if value < 10 * min(bars)[0])
        for place, (value, name) in enumerate(bars):
            ours = name.startswith(("chainer_ext", "Manager"))
            length = min(value, 1.08 * longest)
            axes.barh(place, length, color="#c2410c" if ours else "#94a3b8")
            cut = " (bar cut off)" if length < value else ""
            axes.text(length, place, f" {number(value)}{cut}", va="center", fontsize=9)
        axes.set_yticks(range(len(bars)), [name for _, name in bars], fontsize=9)
        better = "less" if timed else "more"
        title = f"{table['title']} ({table['unit']}, {better} is better)"
        axes.set_title(title, loc="left", fontsize=9, fontweight="bold")
        axes.set(xlim=(0, 1.4 * longest), xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None})
