"""Comparing a scan on a device with the reference loop on the CPU."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from sb3_stateful.kernels.neuron import NeuronWeights
from sb3_stateful.kernels.reference import GateWeights

_STEPS = 5
_BATCH_SIZE = 3
_TOLERANCE = 1e-4
_TF32_TOLERANCE = 1e-2


def self_check(scan: Callable[..., Any], reference: Callable[..., Any], x: Tensor, rest: Sequence[Any]) -> None:
    """Raise an ``AssertionError`` unless results and gradients agree on a small input of this kind and width.

    :param rest: The arguments after ``starts``. Only their shapes are used, and no global generator is.
    """
    # A user who has allowed TF32 in matrix products gets it in the weights' gradients too.
    tolerance = _TF32_TOLERANCE if torch.backends.cuda.matmul.fp32_precision == "tf32" else _TOLERANCE
    generator = torch.Generator().manual_seed(0)
    with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"):
        inputs = [_stand_in(argument, generator) for argument in (x, *rest)]
        # cuDNN is called in one way if there are resets inside the sequence, and in another if there are none.
        for reset_steps in ([0], [0, 2, 3]):
            starts = torch.zeros(_STEPS, _BATCH_SIZE, dtype=torch.bool)
            starts[reset_steps, 1] = True
            expected = results_and_gradients(reference, inputs, starts, torch.device("cpu"))
            for name, actual in results_and_gradients(scan, inputs, starts, x.device).items():
                error = (actual - expected[name]).norm() / expected[name].norm().clamp(min=1e-3)
                if not error <= tolerance:
                    raise AssertionError(
                        f"{name} differs from the reference loop's, by a relative error of {error:.1e}"
                    )


def results_and_gradients(
    scan: Callable[..., Any], inputs: Sequence[Any], starts: Tensor, device: torch.device
) -> dict[str, Tensor]:
    """Run ``scan`` on ``device``, and backpropagate one fixed random weighting of its results."""
    x, *rest = leaves = tree_map_only(Tensor, lambda tensor: tensor.detach().to(device).requires_grad_(), inputs)
    results, sources = _tensors(scan(x, starts, *rest)), _tensors(leaves)
    generator = torch.Generator().manual_seed(1)
    weightings = [torch.randn(result.shape, generator=generator).to(result) for result in results]
    gradients = torch.autograd.grad(results, sources, weightings, materialize_grads=True)
    named = {f"result {index}": result for index, result in enumerate(results)}
    named |= {f"the gradient of input {index}": gradient for index, gradient in enumerate(gradients)}
    return {name: tensor.detach().cpu() for name, tensor in named.items()}


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _stand_in(argument: Any, generator: torch.Generator) -> Any:
    """Every value is a short binary fraction. Voltages are then exact, so no spike can flip on rounding."""

    def draw(like: Tensor) -> Tensor:
        def integers(low: int, high: int, shape: Sequence[int]) -> Tensor:
            return torch.randint(low, high + 1, tuple(shape), generator=generator, dtype=torch.float32)

        if like.ndim == 1 or (isinstance(argument, NeuronWeights) and like is argument.adaptation):
            # These are decays, thresholds, biases and the like.
            return integers(2, 3, like.shape) / 4
        if isinstance(argument, GateWeights | NeuronWeights):
            return integers(-8, 8, like.shape) / 2 ** (3 + round(math.log2(like.shape[1]) / 2))
        return integers(-8, 8, (_STEPS, _BATCH_SIZE, like.shape[-1])[-like.ndim :]) / 8

    return tree_map_only(Tensor, draw, argument)
