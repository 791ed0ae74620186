"""An agent learns Connect Four by playing itself and its earlier snapshots. With --play, you then play against it.

Writes connect_four.png, its win rate, and connect_four.zip. With --steps 0 --play, that file plays.
Needs: pip install "sb3-stateful[examples]"
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from pettingzoo.classic import connect_four_v3
from stable_baselines3.common.env_util import make_vec_env

from sb3_stateful import MAPPO, MultiAgentEnv, evaluate_agents


def win_rate(model: MAPPO, games: int) -> float:
    """Against a random player, with half of the games in each seat."""
    game, seats = connect_four_v3.raw_env(), (model.agents, model.agents[::-1])
    returns = [evaluate_agents(model, game, games // 2, fixed_agents={other: "random"})[own] for own, other in seats]
    return np.mean(np.greater(returns, 0))


def train(steps: int) -> None:
    env = make_vec_env(lambda: MultiAgentEnv(connect_four_v3.raw_env()), n_envs=32, seed=0)
    settings = {
        "centralized_critic": False,
        "policy_kwargs": {"net_arch": [128, 128]},
    }  # A player sees the whole board.
    model = MAPPO("MlpPolicy", env, share_parameters=True, snapshot_share=0.3, seed=0, **settings)
    rates, games = {}, int(np.clip(steps // 2000, 4, 200))
    while model.num_timesteps < steps:
        model.learn(steps // 10 + 1, reset_num_timesteps=False)
        rates[model.num_timesteps] = rate = win_rate(model, games)
        print(f"After {model.num_timesteps:,} moves, it wins {rate:.0%} of its games against a random player.")
    model.save("connect_four")
    plt.plot(list(rates), list(rates.values()), "o-")
    plt.gca().set(xlabel="moves", ylabel="share of wins against a random player", title="Connect Four, self-play")
    plt.savefig("connect_four.png")


def show(board: np.ndarray) -> None:
    print(*(" ".join(".XO"[cell] for cell in row) for row in board @ [1, 2]), "1 2 3 4 5 6 7", sep="\n")


def ask(observation: dict, info: dict) -> int:
    show(observation["observation"])
    columns = [str(column + 1) for column in np.flatnonzero(observation["action_mask"])]
    while (answer := input("You are X. Your column: ").strip()) not in columns:
        print(f"Choose one of {', '.join(columns)}.")
    return int(answer) - 1


def play() -> None:
    model, game, state = MAPPO.load("connect_four", fixed_agents={"player_0": ask}), connect_four_v3.env(), None
    game.reset()
    while not any(game.terminations.values()):
        agent = game.agent_selection
        actions, state = model.predict_agents({agent: game.observe(agent)}, state=state, deterministic=True)
        game.step(actions[agent])
    show(game.observe("player_0")["observation"])
    print({1: "You win.", 0: "A draw.", -1: "You lose."}[game.rewards["player_0"]])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=400_000)
parser.add_argument("--play", action="store_true")
args = parser.parse_args()
if args.steps:
    train(args.steps)
if args.play:
    play()
