"""Two agents invent a language: only the speaker knows the goal, and only the listener can move.

Writes speaker_listener.png, a learning curve, and speaker_listener.gif, the trained team at play.
Needs, in a clone: pip install ".[examples]"
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from mpe2 import simple_speaker_listener_v4
from PIL import Image
from stable_baselines3.common.env_util import make_vec_env

from sb3_stateful import MADDPG, MultiAgentEnv, evaluate_policy

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300_000)
steps = parser.parse_args().steps


def make_env():
    return MultiAgentEnv(simple_speaker_listener_v4.parallel_env())


env = make_vec_env(make_env, n_envs=8)
model = MADDPG("MlpPolicy", env, seed=1).learn(steps, progress_bar=True)

returns = np.mean(env.env_method("get_episode_rewards"), axis=0)
window = max(len(returns) // 25, 1)
smoothed = np.convolve(returns, np.ones(window) / window, "valid")
plt.plot(np.linspace(steps * window / len(returns), steps, len(smoothed)), smoothed)
plt.gca().set(xlabel="steps", ylabel="return per agent, while exploring", title="MADDPG on speaker-listener")
plt.savefig("speaker_listener.png")

# A trained team plays through PettingZoo's own loop.
game = simple_speaker_listener_v4.parallel_env(render_mode="rgb_array")
frames = []
for seed in range(int(np.clip(steps // 10_000, 1, 5))):
    observations, infos = game.reset(seed=seed)
    state = None
    while game.agents:
        actions, state = model.predict_agents(observations, infos, state, deterministic=True, agents=game.agents)
        observations, rewards, terminations, truncations, infos = game.step(actions)
        frames.append(Image.fromarray(game.render()).reduce(2))
frames[0].save("speaker_listener.gif", save_all=True, append_images=frames[1:], duration=100, loop=0)

mean, _ = evaluate_policy(model, make_vec_env(make_env, n_envs=10, seed=1000), int(np.clip(steps // 500, 10, 200)))
print(f"Mean return per agent: {mean:.1f}")
