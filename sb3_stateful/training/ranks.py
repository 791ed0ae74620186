"""What the processes of a data-parallel run share. With a single process, nothing here does anything."""

import atexit
import datetime
import functools
import os
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from stable_baselines3.common.callbacks import ProgressBarCallback
from stable_baselines3.common.running_mean_std import RunningMeanStd
from torch import Tensor, nn

from sb3_stateful._process import rank_and_size


@functools.cache
def _patient_group(_world: object) -> Any:
    """It still fails at once if a rank dies, since that closes its connections."""
    return dist.new_group(backend="gloo", timeout=datetime.timedelta(days=7))


def _require_a_gpu_each() -> None:
    """NCCL cannot put two ranks on one GPU. Every rank of a machine raises, so that none waits for the others."""
    n_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if n_ranks > (n_gpus := torch.cuda.device_count()):
        raise ValueError(
            f"This machine runs {n_ranks} ranks, which need a GPU each, but it has {n_gpus}. Start them with "
            f"--nproc-per-node={n_gpus}, or give device='cpu'."
        )


class Ranks:
    """This process's place in the run. Only ``learn`` talks to the others, so one rank may load and play alone."""

    def __init__(self, device: torch.device, is_alone: bool = False) -> None:
        """:param is_alone: Whether the algorithm trains by itself, even under ``torchrun``."""
        self.rank, self.size = (0, 1) if is_alone else rank_and_size()
        if self.size > 1 and device.type == "cuda" and device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
            _require_a_gpu_each()
        self.device = device
        self._shared_statistics: list[RunningMeanStd] = []

    def join(self, policy: nn.Module, statistics: list[RunningMeanStd]) -> None:
        """Connect if nobody has yet, and take rank 0's weights and VecNormalize statistics."""
        if self.size == 1:
            return
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if not dist.is_initialized():
            dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo")
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
        self.wait_for_all()
        for tensor in policy.state_dict().values():
            dist.broadcast(tensor, 0)
        copies = [[part.copy() for part in statistics]]
        dist.broadcast_object_list(copies, 0)
        self._shared_statistics = copies[0]
        for own, shared in zip(statistics, self._shared_statistics, strict=True):
            vars(own).update(vars(shared))

    def wait_for_all(self) -> None:
        """Call this after callbacks. One that evaluates may take longer than the process group's own timeout."""
        if self.size > 1:
            dist.barrier(_patient_group(dist.group.WORLD))

    def require_same(self, settings: dict[str, object]) -> None:
        """Raise on every rank unless all have these settings, without which they would fall out of step."""
        if self.size == 1:
            return
        everyone: list = [None] * self.size
        dist.all_gather_object(everyone, settings)
        for name in settings:
            if len({repr(theirs[name]) for theirs in everyone}) > 1:
                raise ValueError(f"Every rank needs the same {name}, but they have {[s[name] for s in everyone]}.")

    def total(self, tensor: Tensor) -> Tensor:
        """The sum of ``tensor`` over all ranks."""
        if self.size > 1:
            tensor = tensor.detach().clone()
            dist.all_reduce(tensor)
        return tensor

    def most(self, count: int) -> int:
        """The largest ``count`` of any rank."""
        if self.size == 1:
            return count
        counts = torch.tensor(count, device=self.device)
        dist.all_reduce(counts, dist.ReduceOp.MAX)
        return int(counts)

    def agree(self, go_on: bool, num_timesteps: int) -> tuple[bool, int]:
        """Whether every rank wants to go on, and the furthest that any has got."""
        if self.size == 1:
            return go_on, num_timesteps
        votes = torch.tensor([not go_on, num_timesteps], device=self.device)
        dist.all_reduce(votes, dist.ReduceOp.MAX)
        return not votes[0], int(votes[1])

    def sum_gradients(self, parameters: list[Tensor], loss: Tensor) -> Tensor:
        """Sum the gradients over all ranks in one message, and return the summed loss."""
        if self.size == 1:
            return loss
        parts = [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters]
        flat = torch.cat([*parts, loss.detach().view(1)])
        dist.all_reduce(flat)
        for parameter, gradient in zip(parameters, flat[:-1].split([len(part) for part in parts]), strict=True):
            parameter.grad = gradient.view_as(parameter)
        return flat[-1]

    def merge_statistics(self, statistics: list[RunningMeanStd]) -> None:
        """Give every rank the VecNormalize statistics of all the data that any of them has seen."""
        if self.size == 1:
            return
        for own, shared in zip(statistics, self._shared_statistics, strict=True):
            # What this rank has added since the last merge, as moments about the mean that all shared then.
            shift = own.mean - shared.mean
            count = np.full_like(shift, own.count - shared.count)
            added = np.stack([count, own.count * shift, own.count * (own.var + shift**2) - shared.count * shared.var])
            count, first, second = self.total(torch.as_tensor(added, device=self.device)).numpy(force=True)
            own.count = shared.count + float(count.flat[0])
            own.mean = shared.mean + first / own.count
            own.var = (shared.count * shared.var + second) / own.count - (first / own.count) ** 2
            vars(shared).update(vars(own))


class ProgressBar(ProgressBarCallback):
    """SB3's bar counts this process's envs. This one counts those of every rank."""

    def _on_training_start(self) -> None:
        super()._on_training_start()
        self._first_step = self.num_timesteps

    def _on_step(self) -> bool:
        self.pbar.update(self.num_timesteps - self._first_step - self.pbar.n)
        return True
