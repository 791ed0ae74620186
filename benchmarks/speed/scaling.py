"""How time and memory per step change with the size of a rollout, and what its buffer takes."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from benchmarks.experiments import make_model
from benchmarks.speed.timing import Bench, peak_bytes, print_header, print_row, spread
from benchmarks.speed.training import DEFAULTS, OURS, SB3_CONTRIB


def _buffer_bytes(model: Any) -> int:
    leaves = tree_leaves(vars(model.rollout_buffer))
    return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, np.ndarray | torch.Tensor))


def growth(bench: Bench) -> None:
    """Every rollout is 4 minibatches, so ten times the envs also means ten times the minibatch."""
    print_header("Per step, against 8 envs with bptt_steps=32", "Time", "Buffer and peak of the update")
    sizes, models = {"": (8, 32), "80 envs": (80, 32), "bptt_steps=320": (8, 320)}, {}
    for label, (n_envs, bptt_steps) in sizes.items():
        model = {"n_steps": 320, "batch_size": 80 * n_envs, "bptt_steps": bptt_steps, "n_epochs": 4}
        model |= {"refresh_states": False, "policy_kwargs": {"lstm_hidden_size": 64}}
        settings = DEFAULTS | OURS | {"n_envs": n_envs, "model": model}
        models[label] = make_model(settings, 0, str(bench.device)).learn(1)
    memory = {label: (_buffer_bytes(m) + peak_bytes(m.train)) / m.n_envs for label, m in models.items()}
    rounds = [
        {label: bench.seconds(partial(m.learn, 1)) / m.n_envs for label, m in models.items()}
        for _ in range(2 * bench.rounds)
    ]
    for label in list(sizes)[1:]:
        print_row([label, spread([times[label] / times[""] for times in rounds]), spread([memory[label] / memory[""]])])


def buffer_size(bench: Bench) -> None:
    print_header("Rollout buffer", "Ours", "sb3-contrib")
    ours, theirs = (_buffer_bytes(make_model(DEFAULTS | c, 0, str(bench.device)).learn(1)) for c in (OURS, SB3_CONTRIB))
    print_row(["CartPole, RecurrentPPO's defaults", f"{ours / 1000:.1f} kB", spread([theirs / ours])])
