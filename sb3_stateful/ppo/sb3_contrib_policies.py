"""Taking sb3-contrib's policy names and classes to mean the same networks built from our cores."""

from typing import Any

from sb3_contrib.common.recurrent import policies as contrib
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_stateful.policies.recurrent import RecurrentPolicy

_CLASSES = (
    contrib.RecurrentActorCriticPolicy,
    contrib.RecurrentActorCriticCnnPolicy,
    contrib.RecurrentMultiInputActorCriticPolicy,
)


def translate(
    policy_class: type[BasePolicy], policy_kwargs: dict[str, Any], is_image: bool
) -> tuple[type[RecurrentPolicy], dict[str, Any]]:
    """Return our policy class and its options for ``policy_class``, or say why there is none."""
    if isinstance(policy_class, type) and issubclass(policy_class, RecurrentPolicy):
        return policy_class, policy_kwargs
    if policy_class in _CLASSES:
        # RecurrentPolicy picks the same extractors from the space, but for MlpLstmPolicy on an image.
        flattens = is_image and policy_class is contrib.RecurrentActorCriticPolicy
        return RecurrentPolicy, ({"features_extractor_class": FlattenExtractor} if flattens else {}) | policy_kwargs
    name = getattr(policy_class, "__name__", repr(policy_class))
    if isinstance(policy_class, type) and issubclass(policy_class, contrib.RecurrentActorCriticPolicy):
        raise ValueError(
            f"{name} subclasses sb3-contrib's LSTM policy, whose methods StatefulPPO does not call, so its "
            "changes would be lost. Subclass sb3_stateful.RecurrentPolicy instead, or give it your network as "
            "policy_kwargs=dict(core=YourCore) or dict(features_extractor_class=YourExtractor)."
        )
    raise ValueError(
        f"StatefulPPO trains a RecurrentPolicy or a SpikingPolicy, but got {name}. For a policy without memory, "
        "use RecurrentPolicy with policy_kwargs=dict(core='mlp'), or the algorithm that this one is made for."
    )
