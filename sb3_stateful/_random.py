"""A model's own random numbers."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

Result = TypeVar("Result")


class Generators:
    """They stand in for NumPy's and torch's global generators while the model learns.

    Those are what SB3's noise, dropout, a user's modules and many envs draw from, so none could be handed another.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._in_use = False
        # Each of these two holds whichever is not global now: the model's or the program's.
        self._numpy: Any = None
        self._torch: dict[str, torch.Tensor] = {}

    @property
    def are_seeded(self) -> bool:
        return self._numpy is not None

    def seed(self, *entropy: int) -> None:
        """The streams are unrelated to those that the same number gives the global generators."""
        with self.in_use(False):
            # Only with the usual kind of generator does an env's own np.random.seed give the usual numbers.
            self._numpy = np.random.MT19937(entropy)
            seed = int(self._numpy.random_raw())
            for kind, generator in self._global_torch.items():
                self._torch[kind] = torch.Generator(generator.device).manual_seed(seed).get_state()

    def seed_from_program(self, rank: int) -> None:
        self.seed(np.random.randint(2**31), int(torch.randint(2**31, (), device="cpu")), rank)

    @functools.cached_property
    def _global_torch(self) -> dict[str, torch.Generator]:
        if self._device.type != "cuda":
            return {"cpu": torch.default_generator}
        index = torch.cuda.current_device()  # This also makes the generators, if CUDA has not been used yet.
        index = index if self._device.index is None else self._device.index
        return {"cpu": torch.default_generator, "cuda": torch.cuda.default_generators[index]}

    @contextlib.contextmanager
    def in_use(self, is_wanted: bool = True) -> Iterator[None]:
        """Inside ``with``, the global generators are these, or with ``False`` the program's."""
        was_in_use = self._in_use
        try:
            self._switch(is_wanted)
            yield
        finally:
            self._switch(was_in_use)

    def aside(self, function: Callable[[], Result]) -> Result:
        """Call ``function`` with the program's generators. This runs at every step, so it is no ``with``."""
        was_in_use = self._in_use
        try:
            self._switch(False)
            return function()
        finally:
            self._switch(was_in_use)

    def _switch(self, is_wanted: bool) -> None:
        if is_wanted == self._in_use:
            return
        self._in_use = is_wanted
        incoming = self._numpy
        self._numpy = get_bit_generator()
        set_bit_generator(incoming)
        for kind, generator in self._global_torch.items():
            incoming = self._torch[kind]
            self._torch[kind] = generator.get_state()
            generator.set_state(incoming)

    def as_if_switched(self) -> None:
        """NumPy draws normal numbers in pairs, and a switch drops the spare one. A run must not depend on that."""
        if self._in_use:
            set_bit_generator(get_bit_generator())

    def as_data(self) -> dict[str, Any] | None:
        if not self.are_seeded:
            return None
        with self.in_use(False):
            return {"numpy": self._numpy.state, "torch": {kind: each.numpy() for kind, each in self._torch.items()}}

    def restore(self, data: Mapping[str, Any], rank: int) -> None:
        """A file holds rank 0's. The other ranks, and a device that it did not use, get streams that follow from it."""
        self.seed(*data["numpy"]["state"]["key"].tolist(), data["numpy"]["state"]["pos"], rank)
        if rank == 0:
            self._numpy.state = data["numpy"]
            self._torch |= {kind: torch.tensor(each) for kind, each in data["torch"].items() if kind in self._torch}


@contextlib.contextmanager
def leaving_no_trace(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Whatever is drawn inside ``with``, the program's generators go on as if nothing had been.

    :param seed: With it, a network is built of the same numbers as in a constructor that got this seed.
    """
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state(legacy=False))
        undo.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        if seed is not None:
            for seed_with in (random.seed, np.random.seed, torch.default_generator.manual_seed):
                seed_with(seed)
        yield
