"""RL Zoo's commands, with our single-agent algorithms added: ``python -m sb3_stateful.zoo train|enjoy ...``"""

import copy
import sys
from typing import Any

from sb3_stateful._options import import_extra
from sb3_stateful.algorithms.dqn import StatefulDQN
from sb3_stateful.algorithms.ppo import StatefulPPO
from sb3_stateful.algorithms.sac import StatefulSAC
from sb3_stateful.algorithms.td3 import StatefulTD3

# Each with the Zoo's algorithm whose search space it takes.
_ALGOS = {
    "stateful_ppo": (StatefulPPO, "ppo_lstm"),
    "stateful_sac": (StatefulSAC, "sac"),
    "stateful_td3": (StatefulTD3, "td3"),
    "stateful_dqn": (StatefulDQN, "dqn"),
}
_COMMANDS = ("train", "enjoy")


def _over(configured: dict[str, Any], sampled: dict[str, Any]) -> dict[str, Any]:
    return sampled | {"policy_kwargs": configured.get("policy_kwargs", {}) | sampled.get("policy_kwargs", {})}


def _experiment_manager(tuning: Any) -> type:
    """The Zoo's own lets a trial's ``policy_kwargs`` replace the file's, which drops the core. This one merges them."""

    class Manager(import_extra("rl_zoo3.exp_manager", "zoo").ExperimentManager):  # type: ignore[misc]
        def hyperparameters_optimization(self) -> None:
            sample = tuning.HYPERPARAMS_SAMPLER[_ALGOS[self.algo][1] if self.algo in _ALGOS else self.algo]
            tuning.HYPERPARAMS_SAMPLER[self.algo] = lambda *args: _over(self._hyperparams, sample(*args))
            super().hyperparameters_optimization()

        def load_trial(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
            without_trial = copy.copy(self)
            without_trial.trial_id = None
            configured, *_ = without_trial._preprocess_hyperparams(without_trial.read_hyperparameters()[0])
            return _over(configured, super().load_trial(*args, **kwargs))

    return Manager


def _main() -> None:
    command = sys.argv.pop(1) if len(sys.argv) > 1 else None
    if command not in _COMMANDS:
        sys.exit(
            f"usage: python -m sb3_stateful.zoo {'|'.join(_COMMANDS)} --algo {'|'.join(_ALGOS)} [RL Zoo's arguments]"
        )
    tuning = import_extra("rl_zoo3.hyperparams_opt", "zoo")
    for name, (algorithm, like) in _ALGOS.items():
        import_extra("rl_zoo3", "zoo").ALGOS[name] = algorithm
        tuning.HYPERPARAMS_CONVERTER[name] = tuning.HYPERPARAMS_CONVERTER[like]
    script: Any = import_extra(f"rl_zoo3.{command}", "zoo")
    script.ExperimentManager = _experiment_manager(tuning)
    getattr(script, command)()


if __name__ == "__main__":
    _main()
