"""Counting an actor's effective synaptic operations, as NeuroBench does, and its other arithmetic."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sb3_stateful.cores import AttentionCore, GRUCore, LRUCore, LSTMCore, MatrixCore, MinGRUCore
from sb3_stateful.cores.decoders import LeakyIntegrator, PopulationDecoder
from sb3_stateful.cores.encoders import PopulationEncoder, RangedEncoder
from sb3_stateful.cores.spiking_actor import SpikingActor
from sb3_stateful.cores.spiking_layer import SpikingLayer
from sb3_stateful.diagnostics.episodes import batched
from sb3_stateful.kernels.backend import unfused
from sb3_stateful.networks.actor import Actor

aten = torch.ops.aten

# A product's last two arguments are its factors.
_PRODUCTS = (aten.mm, aten.bmm, aten.addmm, aten.baddbmm)
# The elementwise products in one step of a unit, or of a neuron's adaptation.
_PRODUCTS_PER_UNIT = {LSTMCore: 3, GRUCore: 3, MinGRUCore: 2, LRUCore: 4}
_PRODUCTS_OF_ADAPTATION = {None: 0, "threshold": 1, "current": 2}
_SPREAD = ("log_std", "actor.log_std")  # Only exploration needs the weights under these names.
_ROWS_AT_ONCE = 256
_ROUNDING = 1e-6  # A spike that is written as hard + soft - soft.detach() misses 1 by less than this.


class Operations(NamedTuple):
    """Effective operations per action."""

    accumulates: float
    multiply_accumulates: float


class OperationCounter(TorchDispatchMode):
    """Counts the matrix products and convolutions that run inside ``with``, whichever module makes them.

    An operation is effective when its weight and its input are both non-zero. A layer accumulates if all
    the input that it ever gets is -1, 0 or 1, and multiplies too if not.

    :param owners: Prefixes and modules. A layer is named for the first of these that holds its weight.
    """

    def __init__(self, *owners: tuple[str, nn.Module]) -> None:
        super().__init__()
        named = [(prefix + name, weight) for prefix, owner in owners for name, weight in owner.named_parameters()]
        self._weights = {_address(weight): (name, weight.numel()) for name, weight in reversed(named)}
        self._counts: Counter[str] = Counter()
        self._multiplying: set[str] = set()
        self._noise: dict[int, Tensor] = {
            _address(weight): weight for name, weight in named if name.startswith(_SPREAD)
        }
        """What depends on the spread. Each is kept alive, so that no other tensor gets its address."""
        self.n_reads = 0
        self.parameters: dict[str, int] = {}
        """The size of each that was used."""
        self.products: dict[str, torch.Size] = {}
        """The sizes of the input and the output of each feed-forward matrix product since the last convolution."""
        self.convolutions: dict[str, int] = {}
        """The dense cost of one pass of each feed-forward one, outside the features extractor."""

    def add(self, layer: str, count: int, inputs: Tensor | None, n_reads: int | None = None) -> None:
        """:param inputs: What the layer got, or ``None`` if it multiplies whatever it gets."""
        self._counts[layer] += count
        self.n_reads += count if n_reads is None else n_reads
        if inputs is None or ((inputs != 0) & ((inputs.abs() - 1).abs() > _ROUNDING)).any():
            self._multiplying.add(layer)

    def per_action(self, n_actions: int) -> dict[str, Operations]:
        return {
            layer: Operations(0.0, count / n_actions)
            if layer in self._multiplying
            else Operations(count / n_actions, 0.0)
            for layer, count in self._counts.items()
        }

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        addresses = _by_address(args).keys()
        if addresses & self._noise.keys():
            # A result that is a view of something else, as a mean is when it is broadcast, stays what it was.
            self._noise |= {address: x for address, x in _by_address(result).items() if address not in addresses}
            return result
        self.parameters.update(self._weights[address] for address in addresses & self._weights.keys())
        if func.overloadpacket in _PRODUCTS:
            left, right = args[-2:]
            count = ((left != 0).sum(-2) * (right != 0).sum(-1)).sum()
            inputs, weight = (right, left.mT) if _address(left) in self._weights else (left, right)
            self.add(layer := self._layer(weight), int(count), inputs)
            if "recurrent" not in layer:
                self.products[layer] = weight.shape[-2:]
        elif func.overloadpacket is aten.convolution:
            inputs, weight, _, *geometry = args

            def count_of(x: Tensor, kernel: Tensor) -> int:
                return int(func(x.float(), kernel.float(), None, *geometry).round().long().sum())

            layer = self._layer(weight)
            n_reads = len(inputs) * int(weight.count_nonzero())
            self.add(layer, count_of(inputs != 0, weight != 0), inputs, n_reads)
            if "recurrent" not in layer and not layer.startswith("features."):
                self.convolutions[layer] = count_of(torch.ones_like(inputs[:1]), torch.ones_like(weight))
            self.products.clear()
        return result

    def _layer(self, weight: Tensor) -> str:
        return self._weights.get(_address(weight), ("other",))[0].removesuffix(".weight")


def _by_address(tree: Any) -> dict[int, Tensor]:
    return {_address(each): each for each in tree_leaves(tree) if isinstance(each, Tensor) and each.numel()}


def _address(tensor: Tensor) -> int:
    """The same for a weight and its transpose."""
    return tensor.untyped_storage().data_ptr()


@torch.no_grad()
def count_operations(subject: Actor, episodes: list[list[Any]]) -> OperationCounter:
    """Act again on the observations of ``episodes``, side by side, and count what that takes.

    Run the actor no more after this, or the count goes on.
    """
    core = subject.core
    if any(isinstance(part, AttentionCore) for part in core.modules()):
        raise ValueError(
            "An AttentionCore cannot be counted fairly: it computes its window's keys again at each step, where a "
            "deployed one would keep them. Compare with another core."
        )
    actors = [part for part in core.modules() if isinstance(part, SpikingActor)]
    owners: list[tuple[str, nn.Module]] = [("", actor) for actor in actors]
    owners += [("features.", part) for part in subject.policy.modules() if isinstance(part, BaseFeaturesExtractor)]
    counter = OperationCounter(*owners, ("", core), ("", subject.policy))

    def count_ends(part: Any, args: Any, _: Any) -> None:
        if isinstance(part, RangedEncoder):  # It multiplies once per receptive field, or per feature's rate.
            per_action = part.output_size if isinstance(part, PopulationEncoder) else part.input_size
            counter.add("encoder", per_action * args[0].shape[:2].numel(), None)
        elif isinstance(part, PopulationDecoder):  # Its weights are applied one by one, not in a product.
            rates = args[0].mean(1)
            counter.add("decoder", int(((rates != 0) & (part.readout().flatten() != 0)).sum()), rates)

    for actor in actors:  # These are parts of a copy, so the hooks can stay.
        actor.encoder.register_forward_hook(count_ends)
        actor.decoder.register_forward_hook(count_ends)
    state = core.initial_state(len(episodes))
    with unfused(), counter:
        for rows in _in_turn(episodes) if state else _in_batches(episodes):
            going_on = tuple(part[: len(rows)] for part in state)
            _, state = subject.act(batched(subject, rows), going_on, torch.zeros(1, len(rows), dtype=torch.bool))
    return counter


def _in_turn(episodes: list[list[Any]]) -> Iterator[list[Any]]:
    """Each step of all the episodes that last that long, with the longest first."""
    steps = itertools.zip_longest(*sorted(episodes, key=len, reverse=True))
    return ([row for row in rows if row is not None] for rows in steps)


def _in_batches(episodes: list[list[Any]]) -> Iterator[list[Any]]:
    rows = [row for episode in episodes for row in episode]
    return (rows[first : first + _ROWS_AT_ONCE] for first in range(0, len(rows), _ROWS_AT_ONCE))


def elementwise_products(core: nn.Module, ticks: int) -> int:
    """Those of gates, of adaptation and of a membrane readout's leak, in one action."""
    total = 0
    part: Any
    for part in core.modules():
        if isinstance(part, SpikingLayer):
            total += ticks * part.linear.out_features * _PRODUCTS_OF_ADAPTATION[part.neuron.adaptation]
        if isinstance(part, LeakyIntegrator):
            total += ticks * part.output_size
        if isinstance(part, MatrixCore):  # An entry decays, is written and is read. A hand turns, and joins the query.
            total += part.key.out_features * (3 * part.value.out_features + 4)
        for cls, per_unit in _PRODUCTS_PER_UNIT.items():
            if issubclass(type(part), cls):
                total += per_unit * len(part.layers) * part.output_size
    return total
