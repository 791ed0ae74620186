"""Train every task of ``settings/suite.toml``, then print the scores and draw the curves.

    python -m benchmarks.suite --workers 2 --out /tmp/suite

Each result is written as it finishes, and the same command goes on from there. Every task's first seed comes before
any second one. After a change to the package, use another folder.
"""

import argparse
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks import report
from benchmarks.experiments import Settings, load_settings, tasks_by_file
from benchmarks.train import RESULTS, train_once


def runs_of(tasks: dict[str, Settings], seeds: list[int] | None) -> list[tuple[str, str, int]]:
    runs = [
        (name, variant, seed)
        for name, task in tasks.items()
        for variant in task["variants"]
        for seed in seeds or task["seeds"]
    ]
    return sorted(runs, key=lambda run: run[2])


def _train(out: Path, run: tuple[str, str, int]) -> None:
    task, variant, seed = run
    train_once(task, variant, load_settings(task, variant), seed, out)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="only the tasks whose names hold this expression")
    parser.add_argument("--tuning", action="store_true", help="only the tasks that may be tuned on, with seed 100")
    parser.add_argument("--workers", type=int, default=1, help="how many runs at once, with one thread each")
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for results")
    args = parser.parse_args(argv)
    if args.tuning and args.out.resolve() == RESULTS.resolve():
        parser.error("--tuning needs --out, so that its seeds stay out of the published results")
    tasks = {name: task for name, task in tasks_by_file()["suite"].items() if re.search(args.pattern, name)}
    tasks = {name: task for name, task in tasks.items() if task.get("is_tuned_on") or not args.tuning}
    if not tasks:
        parser.error(f"no task fits {args.pattern!r}")

    runs = runs_of(tasks, [100] if args.tuning else None)
    if args.workers == 1:
        for run in runs:
            _train(args.out, run)
    else:
        with ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(partial(_train, args.out), runs))
    found = report.by_task([each for each in report.read_results(args.out) if each.task in tasks])
    report.draw(found, args.out / "suite.png")
    print(f"\n{report.suite_table(found)}\nThe curves are in {args.out / 'suite.png'}.")


if __name__ == "__main__":
    main()
