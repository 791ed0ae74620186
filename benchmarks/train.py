"""Train a task from ``settings/`` over several seeds, on one thread.

    python -m benchmarks.train cartpole-novel lstm --seeds 1 2 3

Each result is written as it finishes. Run again, the command skips the seeds that it has already done with
the same settings.
"""

import argparse
import json
import pkgutil
import time
import tomllib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback

from benchmarks.experiments import Settings, all_tasks, evaluate, load_settings, make_model, merged, same_experiment

RESULTS = Path(__file__).with_name("results")


class LearningCurve(BaseCallback):
    """The mean return of recent training episodes, at 40 even intervals."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.interval = steps / 40
        self.points = []

    def _on_step(self) -> bool:
        episodes = self.model.ep_info_buffer
        if episodes and self.num_timesteps >= self.interval * (len(self.points) + 1):
            self.points.append([self.num_timesteps, round(float(np.mean([e["r"] for e in episodes])), 3)])
        return True


def run(settings: Settings, seed: int) -> dict[str, Any]:
    model = make_model(settings, seed)
    curve = LearningCurve(settings["steps"])
    extra = [pkgutil.resolve_name(settings["callback"])()] if "callback" in settings else []
    start = time.process_time()
    model.learn(settings["steps"], [curve, *extra])
    cpu_seconds = round(time.process_time() - start, 1)
    options = dict(settings["evaluation"])
    measure = pkgutil.resolve_name(options.pop("function")) if "function" in options else evaluate
    scores = measure(model, settings, **options)
    return scores | {"seed": seed, "cpu_seconds": cpu_seconds, "curve": curve.points, "settings": settings}


def train_once(task: str, variant: str, settings: Settings, seed: int, out: Path) -> None:
    """Train and write the result, unless ``out`` already holds one from the same settings."""
    torch.set_num_threads(1)
    path = out / task / f"{variant}-{seed}.json"
    result = json.loads(path.read_text()) if path.exists() else {}
    if not same_experiment(result.get("settings", {}), settings):
        result = run(settings, seed)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".tmp").write_text(json.dumps(result) + "\n")
        path.with_suffix(".tmp").replace(path)
    print(f"{task} {variant} seed {seed}: {result['score']:.3f} in {result['cpu_seconds']} s", flush=True)


def main(argv: list[str] | None = None) -> None:
    tasks = all_tasks()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("variants", nargs="*", help="usually cores; by default, all that the task has")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], help="tune on seeds from 100 up")
    parser.add_argument("--set", action="append", default=[], help="change a setting: model.gamma=0.9")
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for results")
    args = parser.parse_args(argv)
    known = list(tasks[args.task]["variants"])
    if not set(args.variants) <= set(known):
        parser.error(f"the variants of {args.task} are {known}")
    if args.set and args.out.resolve() == RESULTS.resolve():
        parser.error("--set needs --out, so that published results keep the published settings")
    try:
        changes = tomllib.loads("\n".join(args.set))
    except tomllib.TOMLDecodeError as error:
        parser.error(f"--set takes TOML, such as model.gamma=0.9 or 'policy=\"SpikingPolicy\"': {error}")

    for variant in args.variants or known:
        for seed in args.seeds:
            train_once(args.task, variant, merged(load_settings(args.task, variant), changes), seed, args.out)


if __name__ == "__main__":
    main()
