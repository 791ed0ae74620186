"""MADDPG's update against a plain loop over the agents, as the team grows."""

from functools import partial

from benchmarks import multi_agent_paper as paper
from benchmarks.multi_agent import game
from benchmarks.speed.timing import Bench, Job, print_header
from sb3_stateful import MADDPG


def _ours(model: MADDPG) -> Job:
    return partial(model.train, 1, model.batch_size)


def _per_agent(model: MADDPG) -> Job:
    agents = paper.agents_like(model)
    batch = paper.transitions(model, model._sample(model.batch_size))
    settings = model.gamma, model.tau, model.max_grad_norm, model.logit_penalty
    return lambda: paper.update(agents, batch, paper.Noise(), False, *settings)


def maddpg(bench: Bench) -> None:
    """Both have the same networks, on the CPU. Ours samples and logs too, while the other is handed a ready batch."""
    print_header("One update in simple_spread", "Ours", "A loop over the agents")
    for n_agents in (3, 24):
        env = game("mpe2.simple_spread_v4", use_state=False, N=n_agents, continuous_actions=True)
        model = MADDPG("MlpPolicy", env, buffer_size=1000, seed=0, device="cpu").learn(26)
        bench.compare_calls(f"{n_agents} agents", [partial(_ours, model), partial(_per_agent, model)])
