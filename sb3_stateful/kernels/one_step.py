"""The gated scans for ``T = 1`` outside a plan. There is no loop to fuse, so torch's own cells are quickest."""

import torch
from torch import Tensor

from sb3_stateful.kernels.reference import GateWeights


def lstm(x: Tensor, starts: Tensor, h: Tensor, c: Tensor, weights: GateWeights) -> tuple[Tensor, ...]:
    h, c = torch.lstm_cell(x[0], _restarted(starts, h, c), *weights)
    return h.unsqueeze(0), c


def gru(x: Tensor, starts: Tensor, h: Tensor, weights: GateWeights) -> Tensor:
    return torch.gru_cell(x[0], _restarted(starts, h)[0], *weights).unsqueeze(0)


def _restarted(starts: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
    if starts.is_cpu and True not in starts.tolist()[0]:
        return state
    reset = starts.T.to(state[0].device, non_blocking=True)
    return tuple(part.masked_fill(reset, 0) for part in state)
