"""Turning a file of an earlier format, or one that a stock algorithm saved, into today's form at the door."""

from typing import Any, NamedTuple

from sb3_stateful.compat import format1
from sb3_stateful.compat.stock_weights import translate_parameters
from sb3_stateful.envs.games import Game


class SavedModel(NamedTuple):
    attributes: dict[str, Any]
    """SB3's counters, the spaces, the policy's class, the episodes in progress, and whatever a user had set."""
    config: dict[str, Any]
    parts: dict[str, Any]
    parameters: dict[str, Any]
    variables: dict[str, Any]

    @classmethod
    def of_parameters(cls, parameters: dict[str, Any]) -> "SavedModel":
        return cls({}, {}, {"statistics": None}, parameters, {})


def algorithm_of(text: dict[str, Any]) -> str | None:
    return text.get("_algorithm") or format1.algorithm_of(text)


def replacements(text: dict[str, Any]) -> dict[str, Any]:
    return format1.replacements(text)


def upgrade_model(
    data: dict[str, Any], text: dict[str, Any], custom_objects: dict[str, Any], parameters: Any, variables: Any
) -> SavedModel:
    raise NotImplementedError


def upgrade_parameters(saved: SavedModel, model: Any) -> SavedModel:
    """Now that ``model`` is built, give the weights and the optimisers' state its names."""
    return saved._replace(parameters=translate_parameters(saved.parameters, model.policy))


def upgrade_replay(archive: dict[str, Any], game: Game) -> dict[str, Any]:
    return archive
