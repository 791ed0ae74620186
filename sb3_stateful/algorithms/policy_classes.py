"""Which of our policies a name or a class stands for. SB3's and sb3-contrib's mean the same networks of our parts."""

import inspect
import warnings
from typing import Any, ClassVar

from gymnasium import spaces
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_stateful._values import flag
from sb3_stateful.networks.features import SMALLEST_CNN_SIDE, channels_first, default_extractor
from sb3_stateful.networks.spiking import POPSAN
from sb3_stateful.policies import popsan
from sb3_stateful.policies.feed_forward import FeedForwardPolicy
from sb3_stateful.policies.recurrent import RecurrentPolicy
from sb3_stateful.policies.spiking import SpikingPolicy

MASKABLE = tuple(MaskablePPO.policy_aliases.values())
# Each has the classes for vectors, for images and for Dicts.
_FAMILIES = [*(tuple(each.policy_aliases.values()) for each in (RecurrentPPO, PPO, SAC, TD3, DQN)), MASKABLE]
_FOR_VECTORS, _FOR_IMAGES, _ = zip(*_FAMILIES, strict=True)
_POPSAN = popsan.PopSANPolicy, popsan.PopSANTD3Policy, popsan.PopSANSACPolicy, popsan.SpikingDQNPolicy

ALIASES: dict[str, type[BasePolicy]] = {
    **PPO.policy_aliases,
    **RecurrentPPO.policy_aliases,
    "RecurrentPolicy": RecurrentPolicy,
    "SpikingPolicy": SpikingPolicy,
}

_INSTEAD = (
    "Subclass sb3_stateful's FeedForwardPolicy or RecurrentPolicy. To change the network, give it a "
    "features_extractor_class, a net_arch or a core, or override unroll or distribution. To add a term to the loss, "
    "override the algorithm's extra_loss."
)
_NOT_CALLED = ("forward", "predict_values", "get_distribution", "_predict", "evaluate_actions", "extract_features")
_NOT_CALLED += ("_get_action_dist_from_latent", "_build_mlp_extractor", "_build", "make_features_extractor")  # type: ignore[assignment]


class PopSANActorPolicy(SpikingPolicy):
    """The network of the PopSAN policies, under this package's algorithms."""

    _spiking = POPSAN
    _defaults: ClassVar = {"core_kwargs": {"hidden_size": 64}, "enable_critic_lstm": False}


def class_named(policy: Any, aliases: dict[str, type[BasePolicy]]) -> Any:
    if isinstance(policy, str) and policy in aliases:
        return aliases[policy]
    if not (isinstance(policy, type) and issubclass(policy, BasePolicy)):
        raise ValueError(f"The policy must be a policy class or one of {list(aliases)}, but got {policy!r}.")
    return policy


def our_class(policy: Any) -> type[RecurrentPolicy]:
    if RecurrentPolicy in policy.mro():
        return policy
    stock = _stock_base(policy)
    return PopSANActorPolicy if stock in _POPSAN else RecurrentPolicy if stock in _FAMILIES[0] else FeedForwardPolicy


def has_core(policy: Any) -> bool:
    return not issubclass(our_class(policy), FeedForwardPolicy)


def our_options(policy: Any, options: dict[str, Any], observed: list[spaces.Space], flattens: bool) -> dict[str, Any]:
    """The options with which :func:`our_class` is ``policy``.

    :param observed: Each agent's observation space.
    :param flattens: Whether an MLP policy flattens an image, as under stock PPO.
    """
    if RecurrentPolicy in policy.mro():
        return options
    stock = _stock_base(policy)
    options = options if stock is policy else _options_set_by(policy, stock, observed[0], options)
    if "features_extractor_class" in options:
        return options
    if stock in _FOR_IMAGES:
        _check_gets_a_cnn(observed, flag("normalize_images", options.get("normalize_images", True)))
    is_flattened = flattens and len(observed[0].shape or ()) == 3 and stock in _FOR_VECTORS
    defaults = {"features_extractor_class": FlattenExtractor} if is_flattened else {}
    return defaults | ({"decoder": "membrane"} if stock is popsan.SpikingDQNPolicy else {}) | options


def small_core_for(policy_class: Any, net_arch: Any, **core_kwargs: Any) -> dict[str, Any]:
    """The defaults of a :class:`RecurrentPolicy` under the algorithms that sb3-contrib has no counterpart of."""
    if issubclass(policy_class, SpikingPolicy | FeedForwardPolicy):
        return {}
    core = {"core": "gru", "core_kwargs": {"hidden_size": 64} | core_kwargs}
    return core | {"net_arch": net_arch, "skip_connection": True}


def refuse_overrides(policy: Any) -> None:
    """Raise if a subclass has methods of SB3's that our algorithms would not call."""
    if RecurrentPolicy in policy.mro():
        names = [
            name for name in _NOT_CALLED if getattr(policy, name, None) is not getattr(RecurrentPolicy, name, None)
        ]
    else:
        stock = _stock_base(policy)
        own = {name for cls in policy.mro() if cls not in stock.mro() for name in vars(cls)}
        names = sorted(name for name in own if name[:2] != "__" and inspect.isroutine(getattr(stock, name, None)))
    if names:
        raise ValueError(
            f"{policy.__name__} overrides {', '.join(names)}, which this algorithm does not call. {_INSTEAD}"
        )


def _stock_base(policy: Any) -> Any:
    known = {*_POPSAN, *(cls for family in _FAMILIES for cls in family)}
    if (stock := next((cls for cls in policy.mro() if cls in known), None)) is None:
        raise ValueError(f"This algorithm would not call the methods of {policy.__name__}. {_INSTEAD}")
    return stock


def _options_set_by(policy: Any, stock: Any, space: spaces.Space, options: dict[str, Any]) -> dict[str, Any]:
    """Those that a subclass's constructor hands to that of ``stock``, which is not run."""
    found: dict[str, Any] = {}

    def note(self: Any, *args: Any, **kwargs: Any) -> None:
        signature = inspect.signature(stock.__init__)
        for name, value in list(signature.bind(self, *args, **kwargs).arguments.items())[4:]:
            found.update(value if name == "options" else {name: value})

    probe: Any = object.__new__(type(policy.__name__, (policy, type("Noting", (stock,), {"__init__": note})), {}))
    does_more = ValueError(f"The constructor of {policy.__name__} does more than set options. {_INSTEAD}")
    try:
        probe.__init__(space, None, None, **options)
    except AttributeError as error:  # It has reached for a network, or added one.
        raise does_more from error
    if any(hasattr(stock, name) or name in ("optimizer", "net_arch") for name in vars(probe)):
        raise does_more
    return {name: value for name, value in found.items() if name != "use_sde"}


def _check_gets_a_cnn(observed: list[spaces.Space], normalize_images: bool) -> None:
    if any(default_extractor(channels_first(space), normalize_images) is not FlattenExtractor for space in observed):
        return
    if len(shape := observed[0].shape or ()) == 3 and sorted(shape)[1] >= SMALLEST_CNN_SIDE:
        raise ValueError(
            f"A CNN policy takes uint8 images in [0, 255], but the observation is {observed[0]}. For images that are "
            "already scaled, put the channels first and pass policy_kwargs=dict(normalize_images=False)."
        )
    warnings.warn(
        f"The observation, {observed[0]}, is not an image of at least {SMALLEST_CNN_SIDE} x {SMALLEST_CNN_SIDE}, so "
        "this CNN policy flattens it. Choose an MLP policy, or give a features_extractor_class.",
        stacklevel=2,
    )
