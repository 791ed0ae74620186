"""Finding a policy's tensors among those of a stock algorithm, or of a team of format 1 or 2."""

import copy
import re
from collections.abc import Container
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from sb3_stateful._files import FORMAT_VERSION
from sb3_stateful.envs.rows import columns_of

# How a name within a group's policy may start in such a file. The first that the file has is the one.
_SOURCES = (
    ("", ""),
    # PPO, MaskablePPO and RecurrentPPO. Before 1.7, SB3 had one name for the extractor.
    (r"(actor|critic)_core\.layers\.(\d+)\.(\w+)", r"lstm_\1.\3_l\2"),
    ("pi_|vf_", ""),
    # MAPPO
    (r"normalizer\.parts\.\d+", "networks.{group}.normalizer.parts.0"),
    ("", "networks.{group}."),
    (r"(\w*features_extractor)", r"networks.0.\1.nets.0.net"),
    # Off policy. A core with an extractor or a skip connection is one level down.
    (r"(pi_)?features_extractor(\.nets\.0\.net)?", "actor{target}.{block}.cores.networks.{row}.before.net"),
    ("actor_core", "actor{target}.{block}.cores.networks.{row}.core"),
    ("actor_core", "actor{target}.{block}.cores.networks.{row}"),
    (r"(mlp_extractor|action_net).*\.(weight|bias)", "actor{target}.{block}.head.weights"),
    (r"critics\.(\d+)\.extractor", r"critic{target}.\1.cores.networks.{group}.before.nets.0.net"),
    (r"critics\.(\d+)\.extractor", r"critic{target}.\1.cores.networks.{group}.before"),
    (r"critics\.(\d+)\.core", r"critic{target}.\1.cores.networks.{group}.core"),
    (r"critics\.(\d+)\.core", r"critic{target}.\1.cores.networks.{group}"),
    (r"critics\.(\d+)\.(hidden|output).*\.(weight|bias)", r"critic{target}.\1.head.weights"),
    (r"normalizer\.parts\.\d+", "normalizer"),
    (r"head\.", ""),
    ("optimizer", "actor_optimizer"),
)
_MAY_BE_UNREAD = re.compile(r"(actor|critic)_target\.|.*(masked|masking|format_version)$")


class Translation:
    """:param weights: The file's ``state_dict``."""

    def __init__(self, policy: Any, weights: dict[str, Any]) -> None:
        self._policy = policy
        self._is_solo = policy.groups[0] is policy
        masking = weights["masked"][0] * self._is_solo if "masked" in weights else torch.tensor(-1.0)
        # Stock weights were trained to act without masks, even where the observation holds one.
        self._weights = {"masking": masking} | weights | {"format_version": torch.tensor(float(FORMAT_VERSION))}
        for name in weights:  # MAPPO's statistics of the game follow the agent's own, with the same count.
            if "masked" in weights and (own := name.replace("normalizer.parts.1", "normalizer.parts.0")) != name:
                of_game = self._weights.pop(name)
                self._weights[own] = torch.cat([weights[own], of_game]) if of_game.ndim else of_game

    def _place(self, name: str) -> tuple[str, dict[str, Any]]:
        """The name within its group, and that group's place. Agents with the same spaces were rows of one block."""
        group, target, own = re.split(r"^(?:groups\.(\d+)\.)?(target\.policy\.)?", name)[1:]
        kinds = [(each.observation_space, each.action_space) for each in self._policy.groups]
        firsts = [kinds.index(kind) for kind in kinds[: int(group or 0) + 1]]
        if group:  # MAPPO's critics had an empty part between the agent's observation and the game's.
            own = re.sub(r"(?<=^vf_features_extractor\.nets\.)[1-9]\d*", lambda part: str(int(part[0]) + 1), own)
        place = {"group": len(firsts) - 1, "block": len(set(firsts)) - 1, "row": firsts.count(firsts[-1]) - 1}
        return own, place | {"target": "_target" if target else ""}

    def source(self, name: str, known: Container[str]) -> str:
        """The file's name for ours, if it has one. A target that the file lacks is a copy of what it follows."""
        own, place = self._place(name)
        found = (re.sub(f"^(?:{ours})", theirs.format(**place), own) for ours, theirs in _SOURCES)
        source = next((each for each in found if each in known), "")
        return source or (place["target"] and self.source(name.replace("target.policy.", ""), known))

    def _part(self, name: str, source: str, whole: Any, is_moment: bool = False) -> Any:
        """Ours, from the file's tensor or from one of its optimiser's moments."""
        own, place = self._place(name)
        group = self._policy.groups[place["group"]]
        if not getattr(whole, "ndim", 0):
            return copy.deepcopy(whole)  # An optimiser counts each weight's steps in place.
        if re.fullmatch(r"\w+\.\d+\.head\.weights\w*", source):
            return _unstacked(group, own, whole[place["group" if own.startswith("critics") else "row"]])
        if own.startswith("normalizer.") and not group.normalize_images:
            raise ValueError("The file's images are divided by 255, and this policy's get statistics.")
        if own.startswith("normalizer.") and self._is_solo:
            index = int(own.split(".")[2])
            keys = columns_of(lambda key, _: key, group.observation_space)
            if own.endswith("mean") and whole[~np.isin(keys, group.normalizer.keys)].any():
                raise ValueError("The file has statistics for more of the observation.")
            return whole[keys == group.normalizer.keys[index]].view_as(group.normalizer.parts[index].mean)
        has_bits = own.startswith("action_net") and isinstance(group.action_space, spaces.MultiBinary)
        if has_bits and len(whole) == 2 * group.head.n_outputs:
            # The file has logits for off and on. Ours is their difference, whose gradient is that of the second.
            return whole[1::2].clone() if is_moment else whole[1::2] - whole[::2]
        return whole

    def weights(self) -> dict[str, Any]:
        """Those that the policy has no place for keep their names, so that loading reports them."""
        sources = {name: self.source(name, self._weights) for name in self._policy.state_dict()}
        unread = {
            old: x for old, x in self._weights.items() if not (old in sources.values() or _MAY_BE_UNREAD.match(old))
        }
        return unread | {name: self._part(name, old, self._weights[old]) for name, old in sources.items() if old}

    def reparametrize(self, changes: dict[tuple[str, str], Any]) -> None:
        """Make the file's changes to the policy's weights. Its target takes them from those."""
        by_name = {".".join(key): change for key, change in changes.items()}
        names = (name for name, _ in self._policy.named_parameters() if "target.policy." not in name)
        ours = {name.rpartition(".")[::2]: by_name[old] for name in names if (old := self.source(name, by_name))}
        self._policy.reparametrize(ours)

    def optimizer(self, live: Any, source: str, saved: dict[str, Any], groups: Any) -> dict[str, Any]:
        """The ``state_dict`` for ``live``, which knows its parameters by our names, from the file's optimiser.

        :param groups: The file's names for the parameters in each of its groups, if it has them.
        """
        names = {weight: name for name, weight in self._policy.named_parameters()}
        sources = {name: self.source(name, self._weights) for name in names.values()}
        owner = source.removesuffix("optimizer").replace("_", ".")
        groups = groups or [[name for name in self._weights if name.startswith(owner) and name in sources.values()]]
        trained = [names[weight] for group in live.param_groups for weight in group["params"] if weight in names]
        state = {}
        param_groups = []
        for theirs, group in zip(groups, saved["param_groups"], strict=True):
            ids = dict(zip(theirs, group["params"], strict=True))
            ours = [name for name in trained if sources[name] in ids]
            param_groups.append(group | {"params": ours})
            for name in ours:
                moments = saved["state"].get(ids[sources[name]], {})
                state[name] = {key: self._part(name, sources[name], x, True) for key, x in moments.items()}
        return {"state": state, "param_groups": param_groups}


def _unstacked(policy: Any, name: str, row: Tensor) -> Tensor:
    """One weight from the row of a whole MLP, in which each layer is its bias and then its transposed matrix."""
    path, _, kind = name.rpartition(".")
    network = policy.critic_networks[int(name.split(".")[1])] if name.startswith("critics") else policy.actor_network
    hidden, last = network.layers
    extracts = getattr(network.extractor, "nets", None) or not network.extraction.only_flattens
    pieces: Any = {}
    for layer in (*hidden[::2], last):
        parts = getattr(layer, "parts", [layer])
        widths = [part.in_features for part in parts]
        size = parts[0].out_features
        n_actions = policy.role.action_width * (len(parts) > 1)
        # A critic with an extractor read the actions first. One without read the previous actions only in its core.
        n_unread = 0 if extracts or network.core is None else n_actions
        bias, matrix, row = row.tensor_split([size, size * (1 + sum(widths) - n_unread)])
        matrix = matrix.view(-1, size).T.roll(-n_actions if extracts else 0, 1)
        if n_unread:
            matrix, memory = matrix.tensor_split([-network.core.output_size], 1)
            view, actions = matrix.tensor_split([-n_actions], 1)
            matrix = torch.cat([view, 0 * actions, memory, actions], 1)
        pieces |= {part: (bias, weight) for part, weight in zip(parts, matrix.split(widths, 1), strict=True)}
    if len(row):
        raise ValueError("The file's layers are larger.")
    return pieces[policy.get_submodule(path)][kind.startswith("weight")].clone(memory_format=torch.contiguous_format)
