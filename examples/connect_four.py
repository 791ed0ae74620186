"""An agent learns Connect Four by playing itself and its earlier snapshots. With --play, you then play against it.

Writes connect_four.png, its rating over time, and connect_four.zip. With --steps 0 --play, that file plays.
Needs, in a clone: pip install ".[examples]"
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from pettingzoo.classic import connect_four_v3

from sb3_stateful import MAPPO, rate_players


def train(steps: int) -> None:
    model = MAPPO.recommended("MlpPolicy", connect_four_v3.raw_env, seed=0, snapshot_interval=steps // 5 + 1)
    model.learn(steps, progress_bar=True).save("connect_four")

    selves = {each.num_timesteps: each for each in (*model.snapshots, model)}
    ratings = rate_players(connect_four_v3.raw_env(), selves | {"random": "random"}, max(steps // 20_000, 2))
    plt.plot(list(selves), [ratings[moves] - ratings["random"] for moves in selves], "o-")
    plt.gca().set(xlabel="moves", ylabel="Elo points above a random player", title="Connect Four, self-play")
    plt.savefig("connect_four.png")
    print(f"It ends {ratings[model.num_timesteps] - ratings['random']:.0f} Elo points above a random player.")


def show(board: np.ndarray) -> None:
    print(*(" ".join(".XO"[cell] for cell in row) for row in board @ [1, 2]), "1 2 3 4 5 6 7", sep="\n")


def ask(observation: dict, info: dict) -> int:
    show(observation["observation"])
    columns = [str(column + 1) for column in np.flatnonzero(observation["action_mask"])]
    while (answer := input("You are X. Your column: ").strip()) not in columns:
        print(f"Choose one of {', '.join(columns)}.")
    return int(answer) - 1


def play() -> None:
    model = MAPPO.load("connect_four", fixed_agents={"player_0": ask})
    game = connect_four_v3.env()
    state = None
    game.reset()
    while not any(game.terminations.values()):
        agent = game.agent_selection
        actions, state = model.predict_agents({agent: game.observe(agent)}, state=state, deterministic=True)
        game.step(actions[agent])
    show(game.observe("player_0")["observation"])
    print({1: "You win.", 0: "A draw.", -1: "You lose."}[game.rewards["player_0"]])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=1_000_000)
parser.add_argument("--play", action="store_true")
args = parser.parse_args()
if args.steps:
    train(args.steps)
if args.play:
    play()
