"""Recurrent PPO on 4,096 worlds of a tensor env, against rsl_rl 6."""

import contextlib
import io
from functools import partial
from typing import Any

import torch
from gymnasium import spaces

from benchmarks.speed.timing import Bench, Job, print_header, print_ratios
from examples.tensor_env import TensorCartPole
from sb3_stateful import StatefulPPO

_N_WORLDS = 4096
_N_STEPS = 24
_N_EPOCHS = 5
_N_MINIBATCHES = 4
_WIDTH = 64
_LAYERS = [64, 64]


class _Pushed(TensorCartPole):
    """The action is a force, since rsl_rl has no discrete ones."""

    single_action_space = spaces.Box(-1, 1, (1,))

    def step(self, actions: torch.Tensor) -> Any:
        return super().step((actions[:, 0].clamp(-1, 1) + 1) / 2)


class _ForRslRl:
    num_envs = _N_WORLDS
    num_actions = 1
    max_episode_length = 500

    def __init__(self, device: torch.device) -> None:
        from tensordict import TensorDict

        self.device = device
        self.cfg: dict[str, Any] = {}
        self._grouped = lambda observations: TensorDict({"policy": observations}, [_N_WORLDS])
        self._env = _Pushed(_N_WORLDS, device)
        self._observations = self._env.reset(seed=0)[0]

    def get_observations(self) -> Any:
        return self._grouped(self._observations)

    def step(self, actions: torch.Tensor) -> Any:
        self._observations, rewards, terminated, truncated, _ = self._env.step(actions)
        return self.get_observations(), rewards, (terminated | truncated).long(), {"time_outs": truncated}


def _ours(device: torch.device, n_rollouts: int, **options: Any) -> Job:
    rollout = _N_WORLDS * _N_STEPS
    settings = {"n_steps": _N_STEPS, "batch_size": rollout // _N_MINIBATCHES, "n_epochs": _N_EPOCHS} | options
    networks = {"lstm_hidden_size": _WIDTH, "net_arch": _LAYERS, "activation_fn": torch.nn.ELU}
    model = StatefulPPO("MlpLstmPolicy", _Pushed(_N_WORLDS, device), policy_kwargs=networks, device=device, **settings)
    return partial(model.learn, n_rollouts * rollout, reset_num_timesteps=False)


def _theirs(device: torch.device, n_rollouts: int) -> Job:
    from rsl_rl.runners import OnPolicyRunner

    network = {"class_name": "RNNModel", "rnn_hidden_dim": _WIDTH, "hidden_dims": _LAYERS}
    algorithm = {"class_name": "PPO", "num_learning_epochs": _N_EPOCHS, "num_mini_batches": _N_MINIBATCHES}
    settings = {
        "num_steps_per_env": _N_STEPS,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "algorithm": algorithm | {"schedule": "fixed", "learning_rate": 3e-4},
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": dict(network),
    }
    with contextlib.redirect_stdout(io.StringIO()):
        return partial(OnPolicyRunner(_ForRslRl(device), settings, device=str(device)).learn, n_rollouts)


def worlds(bench: Bench) -> None:
    """Both have the same networks, rollouts and minibatches. A first round warms them up."""
    is_gpu = bench.device.type == "cuda"
    n_rollouts = 10 if is_gpu else 1
    jobs = {"Ours": _ours(bench.device, n_rollouts)}
    if is_gpu:
        jobs["Ours, cuda_graphs"] = _ours(bench.device, n_rollouts, cuda_graphs=True)
    jobs["rsl_rl"] = _theirs(bench.device, n_rollouts)
    print_header(f"{n_rollouts} x {_N_STEPS} steps of {_N_WORLDS:,} worlds", *jobs)
    rounds = [[bench.seconds(job) for job in jobs.values()] for _ in range(bench.rounds + 1)]
    print_ratios(f"CartPoleNoVel, LSTM {_WIDTH}", rounds[1:], "s")
