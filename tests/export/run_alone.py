"""Plays every recorded episode in a folder through the files beside it, where this package cannot be imported.

`NAME.npz` holds the inputs of each step. The actions go to `NAME.onnx.npy` and `NAME.pt2.npy`.
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import torch


def onnx_step(path):
    session = onnxruntime.InferenceSession(path)
    names = [each.name for each in session.get_inputs()]
    return lambda inputs: session.run(["action", "next_state"], dict(zip(names, inputs, strict=True)))


def torch_step(path):
    module = torch.export.load(path).module()
    return lambda inputs: [output.numpy() for output in module(*map(torch.tensor, inputs))]


def play(step, recording):
    """The state is the file's own throughout. It starts as ones, which the first reset must remove."""
    starts = recording["starts"]
    obs = [recording[name] for name in sorted(recording) if name.startswith("obs")]
    masks = [recording["masks"]] if "masks" in recording else []
    state, actions = np.ones((starts.shape[1], recording["state_size"]), np.float32), []
    for t, start in enumerate(starts):
        action, state = step([*(part[t] for part in obs), start, state, *(mask[t] for mask in masks)])
        actions.append(action)
    return np.array(actions)


if __name__ == "__main__":
    for blocked in ("sb3_stateful", "stable_baselines3", "sb3_contrib", "snntorch", "gymnasium", "numba", "tests"):
        assert blocked not in sys.modules
        sys.modules[blocked] = None
    torch.set_num_threads(1)
    for suffix, load in ((".onnx", onnx_step), (".pt2", torch_step)):
        for path in Path(sys.argv[1]).glob(f"*{suffix}"):
            np.save(f"{path}.npy", play(load(path), dict(np.load(path.with_suffix(".npz")))))
