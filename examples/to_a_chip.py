"""Train a recurrent spiking actor with 8-bit weights, write it as NIR, and play from that file alone."""

import argparse

import gymnasium as gym
import matplotlib.pyplot as plt
import nir
import numpy as np


def cartpole_without_velocities() -> gym.Env:
    position_and_angle = gym.spaces.Box(-5, 5, (2,))
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda obs: obs[[0, 2]], position_and_angle)


class Simulator:
    """NIR's equations by Euler's method, in NumPy. An edge that closes a cycle brings the value of the last tick."""

    def __init__(self, graph: nir.NIRGraph) -> None:
        self.graph = graph
        self.order = ["input"]
        for name in self.order:  # This reaches every node after the one that first feeds it.
            self.order += [after for before, after in graph.edges if before == name and after not in self.order]
        self.reset()

    def reset(self) -> None:
        self.values = {name: np.zeros(node.output_type["output"]) for name, node in self.graph.nodes.items()}
        self.voltages = dict(self.values)

    def tick(self, observation: np.ndarray) -> np.ndarray:
        self.values["input"] = observation
        for name in self.order[1:]:
            node = self.graph.nodes[name]
            x = sum(self.values[before] for before, after in self.graph.edges if after == name)
            if isinstance(node, nir.Affine | nir.Linear):
                x = node.weight @ x + getattr(node, "bias", 0)
            elif isinstance(node, nir.LI | nir.LIF):
                slope = (node.v_leak - self.voltages[name] + node.r * x) / node.tau
                x = self.voltages[name] = self.voltages[name] + self.graph.metadata["dt"] * slope
                if isinstance(node, nir.LIF):
                    x = x > node.v_threshold
                    self.voltages[name] = np.where(x, node.v_reset, self.voltages[name])
            elif not isinstance(node, nir.Output):
                raise ValueError(f"This simulator has no {type(node).__name__}.")
            self.values[name] = x
        return self.values["output"]

    def act(self, observation: np.ndarray) -> np.ndarray:
        """The action values, after the ticks of one env step."""
        if not self.graph.metadata["carry_state"]:
            self.reset()
        return [self.tick(observation) for _ in range(self.graph.metadata["ticks"])][-1]


def train_and_export(path: str, steps: int, seed: int) -> None:
    import torch

    from sb3_stateful import StatefulPPO
    from sb3_stateful.export import export_nir

    torch.set_num_threads(1)  # a network this small gains nothing from more
    settings = {"policy_kwargs": {"core_kwargs": {"weight_bits": 8}}, "seed": seed, "device": "cpu"}
    model = StatefulPPO.recommended("SpikingPolicy", cartpole_without_velocities, **settings)
    export_nir(model.learn(steps, progress_bar=True), path, whole=True)


def play(path: str, n_episodes: int = 20) -> None:
    """This needs neither torch nor the model."""
    simulator = Simulator(nir.read(path))
    env = cartpole_without_velocities()
    returns = []
    spikes = []
    for seed in range(1000, 1000 + n_episodes):
        observation, _ = env.reset(seed=seed)
        is_over = False
        simulator.reset()
        returns.append(0.0)
        while not is_over:
            observation, reward, terminated, truncated, _ = env.step(int(simulator.act(observation).argmax()))
            returns[-1] += reward
            spikes.append(simulator.values["lif"])
            is_over = terminated or truncated

    figure, axes = plt.subplots(figsize=(8, 2.5), layout="constrained")
    axes.imshow(np.transpose(spikes[:200]), cmap="Greys", aspect="auto", origin="lower", interpolation="nearest")
    axes.set(title=f"Spikes of {path}", xlabel="env step", ylabel="neuron")
    figure.savefig("to_a_chip.png")
    print("Wrote to_a_chip.png")
    print(f"return, played from the file: {np.mean(returns):.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    train_and_export("actor.nir", args.steps, args.seed)
    play("actor.nir")
