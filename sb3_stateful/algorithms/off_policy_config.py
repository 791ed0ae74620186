"""The arguments that all off-policy algorithms take, with the defaults that suit one agent with memory."""

import math
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, Field, WrapValidator
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import TrainFrequencyUnit
from stable_baselines3.common.utils import LinearSchedule

from sb3_stateful._options import Kwargs
from sb3_stateful._values import Count, Flag, Maybe, Natural, Share, Steps, Whole, flag
from sb3_stateful.algorithms.config import Config, GradientLimit, LearningRate


def _count_and_unit(value: Any, check: Any) -> tuple[int, str]:
    count, unit = value if isinstance(value, list | tuple) and len(value) == 2 else (value, "step")
    if unit not in ("step", "episode", *TrainFrequencyUnit):
        raise ValueError("must have the unit 'step' or 'episode'")
    return check(count), TrainFrequencyUnit(unit).value


def _only(*allowed: Any, because: str) -> AfterValidator:
    """For those of SB3's arguments that have no meaning here. The values that ask for nothing are taken."""

    def check(value: Any) -> Any:
        if value not in allowed:
            raise ValueError(f"must be left out, because {because}")
        return value

    return AfterValidator(check)


def _replay_options(options: dict[str, Any]) -> dict[str, Any]:
    if options.keys() - {"handle_timeout_termination"}:
        raise ValueError(f"may only hold handle_timeout_termination, because {_OWN_REPLAY}")
    return {name: flag(name, value) for name, value in options.items()}


_NO_SDE = "there is no gSDE off policy. Use action_noise"
_OWN_REPLAY = (
    "replay here keeps whole episodes in order, and each observation once. For HER or a buffer of your own, use "
    "Stable-Baselines3's own SAC, TD3 or DQN"
)
_STOCK_REPLAYS = _only(None, ReplayBuffer, DictReplayBuffer, NStepReplayBuffer, because=_OWN_REPLAY)
_HIDDEN = Field(repr=False)

Frequency = Annotated[Count, WrapValidator(_count_and_unit)]
Tau = Annotated[Share, Field(gt=0)]


class OffPolicyConfig(Config):
    positional: ClassVar[Any] = (
        *("learning_rate", "buffer_size", "learning_starts", "batch_size"),
        *("tau", "gamma", "train_freq", "gradient_steps"),
    )
    learning_rate: LearningRate = LinearSchedule(2e-3, 1e-4, 1.0)  # type: ignore[assignment]
    """At a constant rate, the last model with memory is often far from the best."""
    buffer_size: Count = 1_000_000
    learning_starts: Steps = 1000
    batch_size: Count = 128
    tau: Tau = 0.02
    gamma: Share = 0.98
    train_freq: Frequency = 1
    gradient_steps: Whole = 1
    action_noise: Maybe[Any] = None
    n_steps: Count = 1
    max_grad_norm: GradientLimit = math.inf
    bptt_steps: Count = 8
    burn_in: Natural = 24
    replay_buffer_kwargs: Annotated[Kwargs, AfterValidator(_replay_options)] = {}
    replay_buffer_class: Annotated[Maybe[Any], _STOCK_REPLAYS, _HIDDEN] = None
    optimize_memory_usage: Annotated[Flag, _only(False, because=_OWN_REPLAY), _HIDDEN] = False
    use_sde: Annotated[Flag, _only(False, because=_NO_SDE), _HIDDEN] = False
    use_sde_at_warmup: Annotated[Flag, _only(False, because=_NO_SDE), _HIDDEN] = False
    sde_sample_freq: Annotated[Whole, _only(-1, because=_NO_SDE), _HIDDEN] = -1


NOISY_POSITIONAL = (*OffPolicyConfig.positional, "action_noise")
SB3_SAC_DEFAULTS = {"learning_rate": 3e-4, "learning_starts": 100, "batch_size": 256, "tau": 0.005, "gamma": 0.99}
