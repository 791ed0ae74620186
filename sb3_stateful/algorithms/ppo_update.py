"""PPO's update of one actor and its critic, on one rollout."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from stable_baselines3.common.utils import FloatSchedule, explained_variance
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from sb3_stateful.algorithms.extra_loss import extra_term
from sb3_stateful.algorithms.ppo_log import UpdateLog
from sb3_stateful.algorithms.ppo_loss import TERMS, LossSettings, ppo_loss
from sb3_stateful.cores.spikes import spikes_in
from sb3_stateful.data.advantages import RunningSpread
from sb3_stateful.data.chunks import Chunks, Minibatch
from sb3_stateful.data.rollout import ChunkBuffer
from sb3_stateful.networks.inference import look_ahead
from sb3_stateful.networks.sequences import SequenceBatch
from sb3_stateful.policies.recurrent import RecurrentPolicy
from sb3_stateful.training.firing import firing_term
from sb3_stateful.training.pruning import Pruning
from sb3_stateful.training.steps import GuardedSteps

_LARGEST_INPUT = 1e4
_KL = TERMS.index("approx_kl")


class PPOUpdate:
    """
    :param model: It gives the settings.
    :param firing_weight: ``[1]``, the weight of the actor's firing rate, or ``None`` if that is not penalised.
    """

    def __init__(
        self,
        model: Any,
        policy: RecurrentPolicy,
        rollout: ChunkBuffer,
        spread: RunningSpread,
        firing_weight: Tensor | None,
    ) -> None:
        self._model = model
        self._policy = policy
        self._rollout = rollout
        self._spread = spread
        self._firing_weight = firing_weight
        self._extra_loss = model._own_extra_loss()
        self._ent_coef = FloatSchedule(model.ent_coef)(model._current_progress_remaining)
        self.log = UpdateLog(model.ranks)
        self.n_epochs = 0

    def run(self) -> dict[str, float]:
        """Return what to log under ``train/``."""
        policy = self._policy
        if not self._is_out_of_scale():
            self._descend()
        # Only now may the statistics move, since the rollout had to be replayed under those that it was played with.
        if policy.normalizer is not None:
            for observations in self._rollout.played_observations():
                policy.normalizer.update(policy.tracked(observations), self._model.ranks.total)
        return self.log.terms() | self._about_the_model() if self.log else {}

    def _is_out_of_scale(self) -> bool:
        """Inputs that the normaliser has not yet seen the size of would wreck the weights, so they only teach it."""
        policy = self._policy
        if policy.normalizer is None:
            return False
        scaled = (policy.normalizer(policy.tracked(each)) for each in self._rollout.played_observations())
        are_large = [(part.abs() > _LARGEST_INPUT).any() for each in scaled for part in tree_leaves(each)]
        return bool(self._model.ranks.total(torch.stack(are_large).sum()))

    def _descend(self) -> None:
        """Only ``target_kl`` makes a minibatch wait for the device."""
        model = self._model
        policy = self._policy
        ranks = model.ranks
        policy.set_training_mode(True)
        if policy.value_scale is not None:
            policy.value_scale.update(self._rollout.returns[self._rollout.played], ranks.total)
        steps = GuardedSteps(policy.optimizer, model.max_grad_norm, ranks, policy=policy)
        pruning = Pruning([policy], model.target_fan_in)
        target_kl = model.target_kl
        loss_of = None
        for epoch, batch in self._minibatches():
            loss_of = loss_of or self._loss_function(batch, steps)
            (loss, terms, spikes), gradients = loss_of(batch)
            self.log.add(epoch, terms, spikes, batch.weights)
            if target_kl is not None and ranks.total(terms[_KL]) > 1.5 * target_kl:
                if model.verbose:
                    print(f"Stopping this update in epoch {epoch}: the KL divergence has passed its limit")
                break
            steps.take(loss, gradients)
            pruning.hold()
        pruning.prune(model._run_remaining)
        steps.raise_if_any_was_skipped()

    def _minibatches(self) -> Iterator[tuple[int, Minibatch]]:
        """Those of every epoch, each with its epoch's number."""
        model = self._model
        rollout = self._rollout
        total = model.ranks.total
        is_running = model.normalize_advantage == "running"
        advantages = self._spread.normalized(rollout.advantages, rollout.played, total) if is_running else None
        by_batch = model.normalize_advantage is True
        chunks = Chunks(rollout, model.batch_size, by_batch, total, advantages, model.ranks.most)
        for epoch in range(model.n_epochs):
            if epoch and model.refresh_states:
                chunks.refresh_states(
                    lambda b, state: look_ahead(self._policy, "refresh", b.observations, state, b.starts)[1]
                )
            self.n_epochs += 1
            yield from ((epoch, batch) for batch in chunks.epoch())

    def _settings(self) -> LossSettings:
        model = self._model
        value_scale = self._policy.value_scale
        progress = model._current_progress_remaining
        size = 1.0 if value_scale is None else float(value_scale.size) or 1.0
        clip_range = model.clip_range(progress)
        clip_range_vf = math.inf if model.clip_range_vf is None else model.clip_range_vf(progress) * size
        return LossSettings(clip_range, clip_range_vf, self._ent_coef, model.vf_coef / size**2)

    def _loss_function(self, example: Minibatch, steps: GuardedSteps) -> Callable[..., Any]:
        """From a minibatch to what :meth:`_loss` gives, and the gradients too if a plan can compute them."""
        obstacle = steps.graph_obstacle if self._extra_loss is None else "extra_loss runs in torch"
        scheduled = torch.tensor(self._settings(), dtype=torch.float64), self._firing_weight  # A plan's inputs
        key = self._ent_coef == 0, self._extra_loss, torch.get_num_threads()
        job = self._policy.planner.differentiation(
            self._policy,
            self._loss,
            steps.trained,
            (example, *scheduled),
            key,
            reaches_all=True,
            graph_obstacle=obstacle,
        )
        return lambda batch: job(batch, *scheduled)

    def _loss(
        self, batch: Minibatch, settings: Tensor, firing_weight: Tensor | None
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """The loss, its :data:`TERMS` followed by any extra loss, and the actor's spikes by layer."""
        output = self._policy.unroll(batch.observations, batch.state, batch.starts, batch.masks)
        distribution, values, _, actor = output
        log_prob = distribution.log_prob(batch.actions)
        with torch.set_grad_enabled(self._ent_coef != 0):
            entropy = distribution.entropy()
        loss, terms = ppo_loss(log_prob, entropy, values, batch, settings)
        spikes = spikes_in(actor.stats)
        if firing_weight is not None:
            loss = loss + firing_term(self._policy, firing_weight[0], spikes, batch.weights)
            terms = torch.cat([loss.detach().view(1), terms[1:]])
        if self._extra_loss is not None:
            extra = extra_term(self._extra_loss, self._as_sequences(batch), output)
            loss = loss + extra
            terms = torch.cat([loss.detach().view(1), terms[1:], extra.detach().view(1)])
        return loss, terms, spikes

    def _as_sequences(self, batch: Minibatch) -> SequenceBatch:
        columns = batch.observations, batch.actions, batch.starts.flatten(), batch.weights, batch.masks
        rows = SequenceBatch(*columns, batch.returns, batch.advantages, self._policy)
        return tree_map_only(Tensor, lambda column: column.unflatten(0, batch.starts.shape), rows)

    def _about_the_model(self) -> dict[str, float]:
        rollout = self._rollout
        policy = self._policy
        values, returns = (
            torch.as_tensor(each).numpy(force=True)[rollout.played] for each in (rollout.values, rollout.returns)
        )
        spread = {"std": policy.log_std.exp().mean().item()} if hasattr(policy, "log_std") else {}
        return {"explained_variance": explained_variance(values, returns)} | spread
