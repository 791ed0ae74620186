"""PPO's update of one actor and its critic, on one rollout."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from stable_baselines3.common.utils import explained_variance
from torch import Tensor
from torch.utils._pytree import tree_map_only

from sb3_stateful.algorithms.on_policy import OnPolicy
from sb3_stateful.algorithms.ppo_log import UpdateLog
from sb3_stateful.algorithms.ppo_loss import TERMS, LossSettings, ppo_loss
from sb3_stateful.cores.spikes import firing_rate, spikes_in
from sb3_stateful.data.chunks import Chunks, Minibatch
from sb3_stateful.data.rollout import ChunkBuffer
from sb3_stateful.networks.heads import PolicyOutput
from sb3_stateful.networks.inference import look_ahead
from sb3_stateful.networks.sequences import SequenceBatch, SequenceOutput
from sb3_stateful.policies.recurrent import RecurrentPolicy
from sb3_stateful.training.firing_penalty import NOT_SPIKING
from sb3_stateful.training.steps import GuardedSteps

_KL = TERMS.index("approx_kl")

ExtraLoss = Callable[[SequenceBatch, SequenceOutput], Tensor | None]


class PPOUpdate:
    """
    :param model: It gives the settings.
    :param firing_weight: ``[1]``, the weight of the actor's firing rate, or ``None`` if that is not penalised.
    """

    def __init__(
        self,
        model: OnPolicy,
        policy: RecurrentPolicy,
        rollout: ChunkBuffer,
        firing_weight: Tensor | None,
        extra_loss: ExtraLoss | None = None,
    ) -> None:
        self._model, self._policy, self._rollout = model, policy, rollout
        self._firing_weight, self._extra_loss = firing_weight, extra_loss
        self.log, self.n_epochs = UpdateLog(model.ranks), 0

    def run(self) -> dict[str, float]:
        """Return what to log under ``train/``. Only ``target_kl`` makes a minibatch wait for the device."""
        model, policy, rollout, ranks = self._model, self._policy, self._rollout, self._model.ranks
        policy.set_training_mode(True)
        if policy.value_scale is not None:
            policy.value_scale.update(rollout.returns[rollout.played], ranks.total)
        steps, loss_of = GuardedSteps(policy.optimizer, model.max_grad_norm, ranks, policy=policy), None
        for epoch, batch in self._minibatches():
            loss_of = loss_of or self._loss_function(batch, steps)
            (loss, terms, spikes), gradients = loss_of(batch)
            self.log.add(epoch, terms, spikes, batch.weights)
            if model.target_kl is not None and ranks.total(terms[_KL]) > 1.5 * model.target_kl:
                if model.verbose:
                    print(f"Stopping this update in epoch {epoch}: the KL divergence has passed its limit")
                break
            steps.take(loss, gradients)
        steps.raise_if_any_was_skipped()
        if (
            policy.normalizer is not None
        ):  # The rollout had to be replayed under the statistics that it was played with.
            policy.normalizer.update(rollout.observations, rollout.played, ranks.total)
        return self.log.terms() | self._about_the_model()

    def _minibatches(self) -> Iterator[tuple[int, Minibatch]]:
        """Those of every epoch, each with its epoch's number."""
        model = self._model
        chunks = Chunks(self._rollout, model.batch_size, model.normalize_advantage, model.ranks.total)
        for epoch in range(model.n_epochs):
            if epoch and model.refresh_states:
                chunks.refresh_states(
                    lambda b, state: look_ahead(self._policy, "refresh", b.observations, state, b.starts)[1]
                )
            self.n_epochs += 1
            yield from ((epoch, batch) for batch in chunks.epoch())

    def _settings(self) -> LossSettings:
        model, value_scale = self._model, self._policy.value_scale
        clip_range, clip_range_vf = model.clip_ranges()
        size = 1.0 if value_scale is None else float(value_scale.size) or 1.0
        clip_range_vf = math.inf if clip_range_vf is None else clip_range_vf * size
        return LossSettings(clip_range, clip_range_vf, model.ent_coef, model.vf_coef / size**2)

    def _loss_function(self, example: Minibatch, steps: GuardedSteps) -> Callable[..., Any]:
        """From a minibatch to what :meth:`_loss` gives, and the gradients too if a plan can compute them."""
        obstacle = steps.obstacle if self._extra_loss is None else "extra_loss runs in torch"
        scheduled = torch.tensor(self._settings(), dtype=torch.float64), self._firing_weight  # A plan's inputs
        key = self._model.ent_coef == 0, torch.get_num_threads()
        job = self._policy.planner.differentiation(
            self._policy, self._loss, steps.trained, (example, *scheduled), key, obstacle
        )
        return lambda batch: job(batch, *scheduled)

    def _loss(
        self, batch: Minibatch, settings: Tensor, firing_weight: Tensor | None
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """The loss, its :data:`TERMS` followed by any extra loss, and the actor's spikes by layer."""
        output = self._policy.unroll(batch.observations, batch.state, batch.starts, batch.masks)
        distribution, values, _, actor = output
        log_prob = distribution.log_prob(batch.actions)
        with torch.set_grad_enabled(self._model.ent_coef != 0):
            entropy = distribution.entropy()
        loss, terms = ppo_loss(log_prob, entropy, values, batch, settings)
        spikes = spikes_in(actor.stats)
        if firing_weight is not None:
            if not spikes:
                raise ValueError(NOT_SPIKING)
            loss = loss + firing_weight.to(loss, non_blocking=True)[0] * firing_rate(spikes.values(), batch.weights)
            terms = torch.cat([loss.detach().view(1), terms[1:]])
        if self._extra_loss is not None:
            loss = loss + (extra := self._checked(self._extra_loss, batch, output, log_prob))
            terms = torch.cat([loss.detach().view(1), terms[1:], extra.detach().view(1)])
        return loss, terms, spikes

    def _checked(self, extra_loss: ExtraLoss, batch: Minibatch, output: PolicyOutput, log_prob: Tensor) -> Tensor:
        policy, shape = self._policy, batch.starts.shape
        columns = (batch.observations, policy.to_env(batch.actions), batch.starts.flatten().to(policy.device))
        columns += (batch.weights, batch.masks, batch.returns, batch.advantages)  # type: ignore[assignment]
        sequences = SequenceBatch(*tree_map_only(Tensor, lambda rows: rows.unflatten(0, shape), columns))
        extra = extra_loss(sequences, policy.as_sequence(output, shape)._replace(log_prob=log_prob.view(shape)))
        if extra is None:
            return log_prob.new_zeros(())
        if not isinstance(extra, Tensor) or extra.numel() != 1:
            received = f"shape {list(extra.shape)}" if isinstance(extra, Tensor) else repr(extra)
            raise ValueError(
                f"extra_loss must return a tensor with one element, or None, but gave {received}. For a loss x of "
                "shape [T, B], return (x * batch.weights).sum()."
            )
        return extra.reshape(())

    def _about_the_model(self) -> dict[str, float]:
        rollout, policy = self._rollout, self._policy
        values, returns = (
            torch.as_tensor(each).numpy(force=True)[rollout.played] for each in (rollout.values, rollout.returns)
        )
        spread = {"std": policy.log_std.exp().mean().item()} if hasattr(policy, "log_std") else {}
        return {"explained_variance": explained_variance(values, returns)} | spread
