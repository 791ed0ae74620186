"""An evaluation in which the actor's NIR file plays in each simulator, with ``predict`` only looking on."""

import io

import nir
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm

from benchmarks import operations
from benchmarks.experiments import Settings, evaluation_env
from benchmarks.simulators import IMPORTERS, Episode
from sb3_stateful.export import export_nir


def evaluate(model: BaseAlgorithm, settings: Settings, episodes: int, simulated: int | None = None) -> dict[str, float]:
    """:param simulated: The number of episodes in each simulator, if that is not ``episodes``."""
    scores = operations.evaluate(model, settings, episodes)
    for target in IMPORTERS:
        score, agreement = _played_in(target, model, settings, simulated or episodes)
        scores |= {f"in_{target}": score, f"agreement_in_{target}": agreement}
    return scores


def _played_in(target: str, model: BaseAlgorithm, settings: Settings, episodes: int) -> tuple[float, float]:
    """The file's mean return, and the share of its actions that ``predict`` takes too, from a state of its own."""
    export_nir(model, file := io.BytesIO(), target=target)
    env = evaluation_env(model, settings, 1)
    (observation,) = env.reset()
    returns = []
    agreed = []
    for _ in range(episodes):
        network = Episode(nir.read(file), target)
        state = None
        is_over = False
        while not is_over:
            action = _action(network.act(spaces.flatten(env.observation_space, observation)), env.action_space)
            predicted, state = model.predict(observation, state, np.array([state is None]), deterministic=True)
            agreed.append(np.allclose(action, predicted, atol=1e-3))
            (observation,), _, (is_over,), (info,) = env.step(action[None])
        returns.append(info["episode"]["r"])
    return float(np.mean(returns)), float(np.mean(agreed))


def _action(values: np.ndarray, space: spaces.Space) -> np.ndarray:
    return values.clip(space.low, space.high) if isinstance(space, spaces.Box) else np.asarray(values.argmax())
