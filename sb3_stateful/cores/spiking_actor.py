"""Encoder, spiking layers and decoder as one core that runs several ticks per env step."""

import torch
from torch import Tensor

from sb3_stateful.cores.base import Core, State, Unrolled, unroll_with_hooks
from sb3_stateful.cores.decoders import Decoder
from sb3_stateful.cores.encoders import Encoder
from sb3_stateful.cores.spikes import SPIKES

_ACTIVITY = "activity"
"""Hooks take an ``Unrolled``, so the last layer's output passes through them under this key of ``stats``."""


class SpikingActor(Core):
    """The network that every spiking policy shares. Its output is the decoder's.

    ``stats`` holds the spikes of the encoder, of each layer and of the decoder's neurons, in that order,
    each ``[T, B, ticks, N]``.

    :param encoder: It also sets the number of ticks.
    :param core: The spiking layers, which are handed all ``T * ticks`` steps at once.
    :param decoder: It reads the last layer.
    :param carry_state: Whether membranes last through the episode. If not, the state is empty.
    """

    def __init__(self, encoder: Encoder, core: Core, decoder: Decoder, carry_state: bool) -> None:
        super().__init__(encoder.input_size)
        self.encoder = encoder
        self.core = core
        self.decoder = decoder
        self.ticks = encoder.ticks
        self.carry_state = carry_state
        self.output_size = decoder.output_size
        self._n_core_parts = len(core.initial_state(1))
        self._state_shapes = [part.shape[1:] for part in self.initial_state(1)]

    def initial_state(self, batch_size: int) -> State:
        return self._at_rest(batch_size) if self.carry_state else ()

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        if not self.carry_state:
            state = tuple(part.to(x) for part in self._at_rest(x.shape[0]))
        core_state, decoder_state = state[: self._n_core_parts], state[self._n_core_parts :]
        activity = []
        for encoded in self.encoder(x.unsqueeze(0))[0]:
            spikes, core_state = self.core.step(encoded, core_state)
            output, decoder_state = self.decoder.neurons.step(spikes, decoder_state)
            activity.append(output)
        decoded = self.decoder(torch.stack(activity).unsqueeze(0))[0]
        return decoded, (*core_state, *decoder_state) if self.carry_state else ()

    def unroll(self, x: Tensor, state: State, starts: Tensor) -> Unrolled:
        return self.unroll_with_activity(x, state, starts)[0]

    def unroll_with_activity(self, x: Tensor, state: State, starts: Tensor) -> tuple[Unrolled, Tensor]:
        """:meth:`unroll`, and what the last layer gave the decoder, ``[T, B, ticks, N]``."""
        unrolled = unroll_with_hooks(self, SpikingActor._unroll, x, state, starts)
        return unrolled, unrolled.stats.pop(_ACTIVITY)

    def _unroll(self, x: Tensor, state: State, starts: Tensor) -> Unrolled:
        state, starts = self._checked(x, state, starts, self._state_shapes)
        steps_and_envs = x.shape[:2]
        if not self.carry_state:  # The steps are then independent, so they run side by side.
            x = x.flatten(0, 1).unsqueeze(0)
            state = self._at_rest(x.shape[1])
            starts = starts.new_zeros(x.shape[:2])
        tick_starts = starts.new_zeros(x.shape[0] * self.ticks, x.shape[1])
        tick_starts[:: self.ticks] = starts

        encoded = self.encoder(x).flatten(0, 1)
        hidden = self.core.unroll(encoded, state[: self._n_core_parts], tick_starts)
        last = self.decoder.neurons.unroll(hidden.output, state[self._n_core_parts :], tick_starts)
        output = self.decoder(last.output.unflatten(0, (-1, self.ticks))).reshape(*steps_and_envs, self.output_size)

        def by_step(ticks: Tensor) -> Tensor:
            ticks = ticks.flatten(2).unflatten(0, (-1, self.ticks)).transpose(1, 2)
            return ticks if self.carry_state else ticks[0].unflatten(0, steps_and_envs)

        stats = ({f"{SPIKES}encoder": encoded} if self.encoder.emits_spikes else {}) | hidden.stats
        stats |= {
            name.replace(SPIKES, f"{SPIKES}decoder_").removesuffix("_layer_0"): x for name, x in last.stats.items()
        }
        stats[_ACTIVITY] = hidden.output
        state = (*hidden.state, *last.state) if self.carry_state else ()
        return Unrolled(output, state, {name: by_step(x) for name, x in stats.items()})

    def _at_rest(self, batch_size: int) -> State:
        return (*self.core.initial_state(batch_size), *self.decoder.neurons.initial_state(batch_size))
