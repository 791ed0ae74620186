"""Time MADDPG's update against the per-agent version, and show how time and memory grow with the team.

    python -m benchmarks.multi_agent_speed

The game is simple_spread, in which each agent observes all the others, so a critic's input grows with the square
of the team. Both versions have the default networks and batch size, and take turns on one thread. Ours is timed
through ``train``, sampling and logging included; the other is handed a ready batch.
"""

import argparse
import time
from collections.abc import Callable

import numpy as np
import torch

from benchmarks import multi_agent_paper as paper
from benchmarks.multi_agent import game
from benchmarks.speed.timing import peak_bytes
from sb3_stateful import MADDPG


def filled_model(n_agents: int) -> MADDPG:
    env = game("mpe2.simple_spread_v4", use_state=False, N=n_agents, continuous_actions=True)
    return MADDPG("MlpPolicy", env, buffer_size=1000, n_steps=1, seed=0, device="cpu").learn(26)


def per_agent_update(model: MADDPG) -> Callable[[], None]:
    agents = paper.agents_like(model)
    batch = paper.transitions(model, model._sample(model.batch_size))
    settings = (model.gamma, model.tau, model.max_grad_norm, model.logit_penalty)
    return lambda: paper.update(agents, batch, paper.Noise(), False, *settings)


def milliseconds(update: Callable[[], None], count: int) -> float:
    start = time.process_time()
    for _ in range(count):
        update()
    return (time.process_time() - start) * 1e3 / count


def row(n_agents: int, rounds: int) -> str:
    model = filled_model(n_agents)
    updates = (lambda: model.train(1, model.batch_size), per_agent_update(model))
    count = max(30 // n_agents, 1)
    times = np.array([[milliseconds(update, count) for update in updates] for _ in range(rounds + 1)])[1:]
    low, ratio, high = np.percentile(times[:, 1] / times[:, 0], [25, 50, 75])
    ours, theirs = np.median(times, 0)
    weights = sum(weight.nbytes for weight in model.policy.parameters()) / 1e6
    replay = model.replay_buffer.row_bytes / 1e3
    speed = f"{ours:.1f} | {theirs:.1f} | {ratio:.2f}x ({low:.2f}-{high:.2f})"
    return f"| {n_agents} | {speed} | {weights:.1f} | {peak_bytes(model.policy, updates[0]) / 1e6:.1f} | {replay:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--agents", type=int, nargs="+", default=[3, 6, 12, 24])
    parser.add_argument("--rounds", type=int, default=30, help="turns for each version, after one to warm up")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print("| Agents | Update, ms | Per agent, ms | Ratio (quartiles) | Weights, MB | Update, MB | Replay, kB a step |")
    print("|---" * 7 + "|")
    for n_agents in args.agents:
        print(row(n_agents, args.rounds), flush=True)


if __name__ == "__main__":
    main()
