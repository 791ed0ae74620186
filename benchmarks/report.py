"""Rewrite the tables and pictures of ``docs/results.md`` from ``results/``, and keep its prose.
The picture of ``docs/energy.md`` is drawn too.

    python -m benchmarks.report

What lies between ``<!-- results NAME: PATTERN -->`` and ``<!-- end -->`` is replaced. PATTERN is a regular
expression, matched against the start of ``settings file/task/variant``. A result goes to the first block that it fits.
``<!-- suite NAME: PATTERN -->`` gives the suite's columns, and ``<!-- mean NAME: PATTERN -->`` adds their mean.
"""

import json
import re
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from PIL import Image

from benchmarks.experiments import load_settings, same_experiment, tasks_by_file
from benchmarks.train import RESULTS

PAGE = Path(__file__).parents[1] / "docs" / "results.md"

_BLOCK = re.compile(
    r"(<!-- (?P<kind>results|suite|mean) (?P<name>[\w-]+): (?P<pattern>\S+) -->\n).*?(<!-- end -->)", re.DOTALL
)
_COLUMNS = ["Task", "Variant", "Median", "By seed", "Steps"]
_NOT_MEASURES = {"score", "success", "seed", "cpu_seconds", "curve", "settings"}


class Runs(NamedTuple):
    """Every seed of one variant."""

    file: str
    task: str
    variant: str
    settings: dict[str, Any]
    results: list[dict[str, Any]]

    @property
    def title(self) -> str:
        return self.settings.get("title", self.task)

    def median(self, key: str) -> float:
        return float(np.median([result[key] for result in self.results]))


def read_results(folder: Path) -> list[Runs]:
    """In the order of the settings. A result that its command would not repeat is an error."""
    unread = set(folder.glob("*/*.json"))
    found = []
    for file, tasks in tasks_by_file().items():
        for task, variant in ((name, variant) for name in tasks for variant in tasks[name]["variants"]):
            settings = load_settings(task, variant)
            results = []
            for path in (folder / task).glob(f"{variant}-*.json"):
                result = json.loads(path.read_text())
                if path.stem == f"{variant}-{result['seed']}" and same_experiment(result["settings"], settings):
                    results.append(result)
                    unread.remove(path)
            if results:
                found.append(Runs(file, task, variant, settings, sorted(results, key=lambda result: result["seed"])))
    if unread:
        raise ValueError(f"No current settings gave {sorted(map(str, unread))}. Train them again, or delete them.")
    return found


def _number(value: float) -> str:
    return f"{value:,.{3 if abs(value) < 2 else 2 if abs(value) < 100 else 0}f}"


def _row(runs: Runs) -> list[str]:
    """The variant, its median with any other measures, each seed's score, and the steps."""
    measures = runs.results[0].items()
    extras = [key for key, value in measures if key not in _NOT_MEASURES and isinstance(value, int | float)]
    notes = [f"{key.replace('_', ' ')} {_number(runs.median(key))}" for key in extras]
    return [
        runs.variant,
        f"**{_number(runs.median('score'))}**" + "".join(f"<br>{note}" for note in notes),
        ", ".join(_number(result["score"]) for result in runs.results),
        f"{runs.settings['steps'] / 1000:,.0f}k",
    ]


def _name(runs: Runs) -> str:
    return f"{runs.title}<br>`{runs.task}`"


def table(tasks: list[list[Runs]]) -> str:
    rows = [["" if index else _name(runs), *_row(runs)] for task in tasks for index, runs in enumerate(task)]
    return _markdown(_COLUMNS, rows)


def suite_table(tasks: list[list[Runs]]) -> str:
    def row(runs: Runs) -> list[str]:
        reference = _number(runs.settings["reference"]) if "reference" in runs.settings else ""
        return [_name(runs), *_row(runs), reference, "yes" if runs.settings.get("is_tuned_on") else "no"]

    return _markdown([*_COLUMNS, "Reference", "Tuned on"], [row(runs) for task in tasks for runs in task])


def table_with_mean(tasks: list[list[Runs]]) -> str:
    score, reference = np.mean([(runs.median("score"), runs.settings["reference"]) for (runs,) in tasks], 0)
    return f"{suite_table(tasks)}| Mean of the {len(tasks)} | | **{_number(score)}** | | | {_number(reference)} | |\n"


def by_task(found: list[Runs]) -> list[list[Runs]]:
    return [list(group) for _, group in groupby(found, lambda runs: runs.task)]


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def draw(tasks: list[list[Runs]], path: Path) -> None:
    """One panel per task: the median over seeds of the training return, in a band from the worst to the best."""
    # The mean return of a zero-sum game is always 0.
    tasks = [task for task in tasks if any(score for _, score in task[0].results[0]["curve"])] or tasks
    n_columns = min(len(tasks), 3)
    n_rows = -(-len(tasks) // n_columns)
    figure = Figure((3.6 * n_columns, 2.6 * n_rows), layout="constrained")
    for index, task in enumerate(tasks, 1):
        axes = figure.add_subplot(n_rows, n_columns, index)
        for runs in task:
            if curves := [np.transpose(result["curve"]) for result in runs.results if result["curve"]]:
                steps = max(curves, key=lambda curve: curve[0, 0])[0]
                low, median, high = np.quantile([np.interp(steps, *curve) for curve in curves], [0, 0.5, 1], axis=0)
                (line,) = axes.plot(steps, median, label=runs.variant)
                axes.fill_between(steps, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
                axes.legend(fontsize="x-small", ncols=1 + len(task) // 6)
        axes.set_title(task[0].title, fontsize="small")
        axes.set_xlabel("steps", fontsize="small")
        axes.set_ylabel("training return", fontsize="small")
        axes.tick_params(labelsize="small")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    _save(figure, path)


def draw_energy(found: list[Runs], path: Path) -> None:
    """One panel per task that has both kinds of actor: each variant's median, with its seeds faintly around it."""
    measured = [runs for runs in found if "energy_pj" in runs.results[0]]
    tasks = by_task(measured)
    if not (tasks := [task for task in tasks if len({"firing_rate" in runs.results[0] for runs in task}) == 2]):
        return
    n_columns = min(len(tasks), 3)
    n_rows = -(-len(tasks) // n_columns)
    figure = Figure((4 * n_columns, 3.2 * n_rows), layout="constrained")
    for panel, task in enumerate(tasks, 1):
        axes = figure.add_subplot(n_rows, n_columns, panel)
        for index, runs in enumerate(sorted(task, key=lambda runs: runs.median("energy_pj"))):
            style = (
                {"color": "C1", "marker": "o"} if "firing_rate" in runs.results[0] else {"color": "C0", "marker": "s"}
            )
            middle = runs.median("energy_pj"), runs.median("score")
            axes.scatter(
                *np.transpose([(each["energy_pj"], each["score"]) for each in runs.results]), 9, alpha=0.3, **style
            )
            axes.scatter(*middle, **style)
            offset = (0, 7 if index % 2 else -13)
            axes.annotate(runs.variant, middle, offset, textcoords="offset points", ha="center", fontsize="x-small")
        axes.set(title=task[0].title, xlabel="estimated pJ per action", ylabel="return")
        axes.update_datalim([(0, 0)])
        axes.margins(0.1)
        axes.locator_params("x", nbins=5)
    figure.suptitle("Orange circles spike, and blue squares do not", fontsize="small")
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=90)
    with Image.open(path) as picture:  # a palette makes the file a third of the size
        picture.convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)


def main(page: Path = PAGE, folder: Path = RESULTS) -> None:
    left = read_results(folder)
    draw_energy(left, page.parent / "images" / "return-and-energy.png")

    def rewritten(block: re.Match) -> str:
        chosen = [runs for runs in left if re.match(block["pattern"], f"{runs.file}/{runs.task}/{runs.variant}")]
        if not chosen:
            return block[1] + block[5]
        left[:] = [runs for runs in left if runs not in chosen]
        tasks = by_task(sorted(chosen, key=lambda runs: runs.title))
        picture = f"images/{block['name']}.png"
        draw(tasks, page.parent / picture)
        figures = {"results": table, "suite": suite_table, "mean": table_with_mean}[block["kind"]](tasks)
        return f"{block[1]}\n{figures}\n![Learning curves]({picture})\n\n{block[5]}"

    text = _BLOCK.sub(rewritten, page.read_text(encoding="utf-8"))
    if left:
        raise ValueError(f"No block of {page.name} fits {sorted({runs.task for runs in left})}. Add one for them.")
    page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
