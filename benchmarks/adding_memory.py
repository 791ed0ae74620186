"""An agent that is first trained without memory, as an ``algorithm`` for the settings."""

from typing import Any

from sb3_stateful import StatefulPPO


def with_memory(*args: Any, steps_without: int, core_kwargs: dict, **options: Any) -> StatefulPPO:
    return StatefulPPO(*args, **options).learn(steps_without).with_memory("gru", core_kwargs)
