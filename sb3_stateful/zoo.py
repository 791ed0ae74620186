"""RL Zoo's commands, with ``--algo stateful_ppo`` added: ``python -m sb3_stateful.zoo train|enjoy ...``"""

import sys

from sb3_stateful._options import import_extra
from sb3_stateful.ppo.algorithm import StatefulPPO

_ALGO = "stateful_ppo"
_COMMANDS = ("train", "enjoy")


def _main() -> None:
    command = sys.argv.pop(1) if len(sys.argv) > 1 else None
    if command not in _COMMANDS:
        sys.exit(f"usage: python -m sb3_stateful.zoo {'|'.join(_COMMANDS)} --algo {_ALGO} [RL Zoo's arguments]")
    import_extra("rl_zoo3", "zoo").ALGOS[_ALGO] = StatefulPPO
    tuning = import_extra("rl_zoo3.hyperparams_opt", "zoo")
    for table in (tuning.HYPERPARAMS_SAMPLER, tuning.HYPERPARAMS_CONVERTER):
        table[_ALGO] = table["ppo_lstm"]
    getattr(import_extra(f"rl_zoo3.{command}", "zoo"), command)()


if __name__ == "__main__":
    _main()
