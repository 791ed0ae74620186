"""Print tables of time ratios against the peers, as Markdown.

    python -m benchmarks.speed --device cpu --threads 1

Candidates run in turns, after a warm-up. A ratio is a candidate's time over ours in the same round, so above 1
we are faster. It is shown as the median of the rounds, with their range.
"""

import argparse
import os
import platform
import tempfile

import torch
from llvmlite import binding

from benchmarks.speed import cores, scaling, teams, training, users, worlds
from benchmarks.speed.timing import Bench

SECTIONS = {
    "training": training.first_steps,
    "whole-run": training.whole_run,
    "no-memory": training.without_memory,
    "off-policy": training.off_policy,
    "maddpg": teams.maddpg,
    "extractors": users.extractors,
    "own-core": users.own_core,
    "callbacks": users.callbacks,
    "images": users.images,
    "many-actions": users.many_actions,
    "workers": users.workers,
    "tensor-env": training.tensor_env,
    "worlds": worlds.worlds,
    "predict": training.predict,
    "threads": training.threads,
    "recurrent": cores.recurrent,
    "linear": cores.linear,
    "spiking": cores.spiking,
    "scaling": scaling.growth,
    "window": scaling.window,
    "agents": scaling.agents,
    "buffer": scaling.buffer_size,
}


def _processor() -> str:
    return f"{platform.machine()} ({binding.get_host_cpu_name()})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", help=f"any of {list(SECTIONS)}; by default, all")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1, help="0 leaves torch's default")
    parser.add_argument("--rounds", type=int, default=3, help="of training; the cores get five times as many")
    args = parser.parse_args()
    if not set(args.sections) <= set(SECTIONS):
        parser.error(f"the sections are {list(SECTIONS)}")
    if args.threads:
        torch.set_num_threads(args.threads)

    bench = Bench(torch.device(args.device), args.rounds)
    hardware = torch.cuda.get_device_name(bench.device) if bench.device.type == "cuda" else _processor()
    print(f"{hardware}, {torch.get_num_threads()} thread(s), torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as os.environ["NUMBA_CACHE_DIR"]:  # empty, so that compiling is seen
        training.compile_time(bench)
        for name in args.sections or SECTIONS:
            print(f"\n## {name}\n")
            SECTIONS[name](bench)


if __name__ == "__main__":
    main()
