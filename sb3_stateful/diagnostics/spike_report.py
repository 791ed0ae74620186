"""Measuring a spiking actor on real episodes."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils._pytree import tree_map

from sb3_stateful._values import positive_int
from sb3_stateful.cores.base import start_state
from sb3_stateful.cores.decoders import PopulationDecoder
from sb3_stateful.cores.encoders import PopulationEncoder, RangedEncoder
from sb3_stateful.cores.spiking_actor import SpikingActor
from sb3_stateful.diagnostics.operations import OperationCounter, Operations
from sb3_stateful.diagnostics.report import SpikeReport
from sb3_stateful.envs.batched import as_vec_env
from sb3_stateful.evaluation import evaluate_policy, frozen
from sb3_stateful.networks.actor import not_spiking, policy_of, spiking_actor_of
from sb3_stateful.networks.spiking import spikes_in

_RASTER_STEPS = 200


def spike_report(
    model: Any,
    env: gym.Env | VecEnv,
    n_eval_episodes: int = 10,
    deterministic: bool = True,
    use_masking: bool = True,
    mlp_layers: Sequence[int] | None = None,
) -> SpikeReport:
    """Play some episodes, and measure the spiking actor's firing, operations and energy.

    :param model: A single-agent model with :class:`SpikingPolicy`, a PopSAN policy or :class:`SpikingDQNPolicy`.
    :param env: The env to play. If the model trains under ``VecNormalize`` and this env has none, the
        model's statistics are applied. No statistics are updated.
    :param n_eval_episodes: The number of episodes.
    :param deterministic: Whether to take the most likely actions, rather than sample them.
    :param use_masking: Whether to find and apply masks, as ``learn`` does.
    :param mlp_layers: The hidden widths of the MLP to compare with. They default to the spiking layers' own.
    """
    n_eval_episodes = positive_int("n_eval_episodes", n_eval_episodes)
    widths = None if mlp_layers is None else [positive_int("mlp_layers", width) for width in mlp_layers]
    actor = spiking_actor_of(model, "spike_report").core
    if not isinstance(actor, SpikingActor):
        raise not_spiking(model, "spike_report")
    with _Recorder(policy_of(model), actor) as played, frozen(as_vec_env(env)) as vec_env:
        mean_return, _ = evaluate_policy(
            model, vec_env, n_eval_episodes, deterministic, callback=played.keep, warn=False, use_masking=use_masking
        )
    episodes = played.episodes
    n_actions = sum(map(len, episodes))
    with torch.no_grad():
        counts, raster = _count_spikes(actor, episodes)
        operations = _count_operations(actor, episodes).per_action(n_actions)
    extractor = {f"features.{name}": count for name, count in played.extractor_operations(n_actions).items()}

    if widths is None:
        widths = [len(layer) for name, layer in counts.items() if not name.startswith(("encoder", "decoder"))]
    sizes = (actor.input_size, *widths, actor.output_size)
    dense = Operations(0, sum(n_in * n_out for n_in, n_out in itertools.pairwise(sizes)))
    return SpikeReport(
        mean_return=float(np.mean(mean_return)),
        n_actions=n_actions,
        ticks=actor.ticks,
        n_neurons={name: len(layer) for name, layer in counts.items()},
        firing_rates={
            name: int(layer.sum()) / (len(layer) * actor.ticks * n_actions) for name, layer in counts.items()
        },
        dead_neurons={name: int((layer == 0).sum()) for name, layer in counts.items()},
        operations=extractor | operations,
        mlp_sizes=sizes,
        mlp_operations=Operations._make(map(sum, zip(dense, *extractor.values(), strict=True))),
        raster=raster,
    )


class _Recorder(contextlib.ExitStack):
    """While open, keeps the spiking actor's input and counts the work of the features extractor before it."""

    def __init__(self, policy: nn.Module, actor: SpikingActor) -> None:
        super().__init__()
        self.episodes: list[Tensor] = []
        self._running: dict[int, list[Tensor]] = {}
        self._extractor: tuple[nn.Module, Any] | None = None
        self._counter: OperationCounter | None = None
        self.enter_context(actor.encoder.register_forward_hook(self._on_encoder))
        for module in policy.modules():
            if isinstance(module, BaseFeaturesExtractor) and list(module.parameters()):
                self.enter_context(module.register_forward_hook(self._on_extractor))

    def _on_encoder(self, _: nn.Module, args: Any, __: Any) -> None:
        self._features = args[0].flatten(0, 1)

    def _on_extractor(self, extractor: nn.Module, args: Any, _: Any) -> None:
        self._extractor = extractor, args[0]  # Of nested extractors, the outermost is the last to end.

    @torch.no_grad()
    def keep(self, locals_: dict[str, Any], _: Any) -> None:
        """SB3's evaluation calls this for each env whose step counts."""
        env = locals_["i"]
        self._running.setdefault(env, []).append(self._features[env].clone())
        if locals_["done"]:
            self.episodes.append(torch.stack(self._running.pop(env)))
        if self._extractor is not None:
            extractor, obs = self._extractor
            self._counter = self._counter or OperationCounter(extractor)
            with self._counter:
                extractor(tree_map(lambda part: part[env : env + 1], obs))
            self._extractor = extractor, obs  # The hook has just put one row in its place.

    def extractor_operations(self, n_actions: int) -> dict[str, Operations]:
        return {} if self._counter is None else self._counter.per_action(n_actions)


def _count_spikes(actor: SpikingActor, episodes: list[Tensor]) -> tuple[dict[str, Tensor], dict[str, np.ndarray]]:
    """Return each neuron's number of spikes, by layer, and the raster."""
    counts: dict[str, Any] = {}
    raster: dict[str, np.ndarray] = {}
    for episode in episodes:
        starts = torch.zeros(len(episode), 1, dtype=torch.bool)
        stats = actor.unroll(episode.unsqueeze(1), start_state(actor, 1, episode.device), starts).stats
        for name, layer in spikes_in(stats).items():
            fired = layer.flatten(0, 2) != 0
            counts[name] = counts.get(name, 0) + fired.sum(0)
            raster.setdefault(name, fired[: _RASTER_STEPS * actor.ticks].numpy(force=True).copy())
    return counts, raster


def _count_operations(actor: SpikingActor, episodes: list[Tensor]) -> OperationCounter:
    """Replay with ``step``, since the products inside a fused scan cannot be seen."""
    counter, encoder = OperationCounter(actor), actor.encoder
    if isinstance(encoder, RangedEncoder):  # It multiplies once per receptive field, or per feature's rate.
        per_action = encoder.output_size if isinstance(encoder, PopulationEncoder) else encoder.input_size
        counter.add("encoder", per_action * sum(map(len, episodes)), None)

    def count_readout(decoder: Any, args: Any, _: Any) -> None:
        if isinstance(decoder, PopulationDecoder):  # Its weights are applied one by one, not in a product.
            rates = args[0].mean(1)
            counter.add("decoder", int(((rates != 0) & (decoder.weight.flatten() != 0)).sum()), rates)

    packed = pack_sequence(episodes, enforce_sorted=False)  # The episodes run side by side, the longest first.
    state = start_state(actor, len(episodes), packed.data.device)
    with actor.decoder.register_forward_hook(count_readout), counter:
        for x in packed.data.split(packed.batch_sizes.tolist() if actor.carry_state else 1024):
            _, state = actor.step(x, tuple(part[: len(x)] for part in state))
    return counter
