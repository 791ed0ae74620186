"""An evaluation in which the actor's NIR file plays, with ``predict`` only looking on."""

import io

import nir
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from benchmarks import operations
from benchmarks.experiments import Settings, evaluation_env
from examples.to_a_chip import Simulator
from sb3_stateful.export import export_nir


def evaluate(model: BaseAlgorithm, settings: Settings, episodes: int) -> dict[str, float]:
    """The file's mean return, and the share of its actions that ``predict`` takes too, from a state of its own."""
    export_nir(model, file := io.BytesIO(), whole=True)
    simulator, env = Simulator(nir.read(file)), evaluation_env(model, settings, 1)
    returns, agreed, observations, state = [], [], env.reset(), None
    while len(returns) < episodes:
        action = simulator.act(observations[0]).argmax()
        predicted, state = model.predict(observations, state, np.array([state is None]), deterministic=True)
        agreed.append(action == predicted[0])
        observations, _, (done,), (info,) = env.step(np.array([action]))
        if done:
            returns.append(info["episode"]["r"])
            simulator.reset()
            state = None
    scores = {"score": float(np.mean(returns)), "agreement": float(np.mean(agreed))}
    return operations.evaluate(model, settings, episodes) | scores
