"""The replay buffer: one ring of rows for each env, from which windows are drawn."""

import warnings
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch

from sb3_stateful._files import FORMAT_VERSION, PathOrFile, atomic_write, check_format_version, reading
from sb3_stateful._memory import describe_excess
from sb3_stateful.data.windows import Batch, Sampling, Steps, scaled
from sb3_stateful.envs.team import Team, TeamObservation, width

_COLUMNS = ("features", "pixels", "masks", "actions", "rewards", "acting", "truncated")

Archive = dict[str, Any]


class TeamReplayBuffer:
    """Each observation is stored once: a transition's next observation is the next row.

    Every run of transitions is closed by a row in which nobody acts. That row holds the episode's final
    observation, or for now the newest one. So whatever a window crosses, be it an episode's end or the seam
    of the ring, state resets there and no return reaches over it.

    :param buffer_size: The number of rows, over all envs. An episode takes one more than its length.
    """

    def __init__(self, buffer_size: int, team: Team, n_envs: int) -> None:
        self.team, self.n_envs, self.n_rows = team, n_envs, max(buffer_size // n_envs, 2)
        self._is_pixel, rows = team.is_pixel(), (n_envs, self.n_rows)
        n_pixels = int(self._is_pixel.sum())
        floats, flags = team.n_features + team.action_width + team.n_agents, team.mask_width + 2 * team.n_agents
        self.row_bytes = 4 * floats + flags - 3 * n_pixels
        # Memory is taken only as rows are written, so a buffer that is never filled may be larger than the machine.
        excess = describe_excess("a full replay", self.n_rows * n_envs * self.row_bytes, {"buffer_size": buffer_size})
        try:
            self.features = np.zeros((*rows, team.n_features - n_pixels), np.float32)
            self.pixels = np.zeros((*rows, n_pixels), np.uint8)
            self.masks = np.zeros((*rows, team.mask_width), bool)
            self.actions = np.zeros((*rows, team.action_width), np.float32)
            self.rewards = np.zeros((*rows, team.n_agents), np.float32)
            self.acting = np.zeros((*rows, team.n_agents), bool)
            self.truncated = np.zeros((*rows, team.n_agents), bool)
            """Set where an agent does not act, but has not terminated either, so the row has a value for it."""
        except (MemoryError, ValueError) as error:
            raise ValueError(excess or f"There is no memory left for {buffer_size=}. Lower it.") from error
        if excess is not None:
            warnings.warn(excess, stacklevel=2)
        self._written = np.zeros(n_envs, int)
        self._ended = np.ones(n_envs, bool)

    def size(self) -> int:
        """The number of transitions held, over all envs."""
        return int(self.acting[:, : self._written.max()].any(-1).sum())

    def add(
        self,
        observed: TeamObservation,
        starts: np.ndarray,
        actions: np.ndarray,
        rewards: np.ndarray,
        after: TeamObservation,
        goes_on: np.ndarray,
        dones: np.ndarray,
    ) -> None:
        """Store one transition for each env. Where it does not follow on from the last, that one counts as truncated.

        :param starts: bool ``[n_envs]``, set where ``observed`` is an episode's first.
        :param after: What the step led to, which is the final observation where ``dones`` is set.
        :param goes_on: bool ``[n_envs, N]``, set for agents that are still acting, or have just been truncated.
        """
        envs = np.arange(self.n_envs)
        newest, (features, pixels) = (envs, (self._written - 1) % self.n_rows), self._split(observed.features)
        has_moved = (self.features[newest] != features).any(1) | (self.pixels[newest] != pixels).any(1)
        is_new_run = self._ended | starts | has_moved
        written = self._written + 1 + is_new_run
        row, closing = (envs, (written - 2) % self.n_rows), (envs, (written - 1) % self.n_rows)
        # A row counts once someone acts in it. That comes last, so Ctrl-C cannot leave half a transition.
        self.acting[closing] = self.acting[row] = self.actions[closing] = self.rewards[closing] = 0
        self.features[closing], self.pixels[closing] = self._split(after.features)
        self.masks[closing], self.truncated[closing] = after.masks, goes_on
        self.features[row], self.pixels[row], self.masks[row] = features, pixels, observed.masks
        self.actions[row], self.rewards[row] = actions, rewards
        still_truncated = self.truncated[row] & ~(observed.acting | is_new_run[:, None])
        self._written, self._ended = written, np.array(dones, bool)
        self.acting[row], self.truncated[row] = observed.acting, still_truncated

    def _split(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The columns that are kept as floats, and those of images, as bytes."""
        if not self.pixels.size:
            return features, np.empty((*features.shape[:-1], 0), np.uint8)
        pixels = np.rint(features[..., self._is_pixel] * 255).astype(np.uint8)
        return features[..., ~self._is_pixel], pixels

    def _features_at(self, places: np.ndarray) -> np.ndarray:
        floats = self._take("features", places)
        if not self.pixels.size:
            return floats
        pixels = self._take("pixels", places) / np.float32(255)
        if not floats.size:
            return pixels
        features = np.empty((*places.shape, self.team.n_features), np.float32)
        features[..., self._is_pixel], features[..., ~self._is_pixel] = pixels, floats
        return features

    def end_episodes(self) -> None:
        """Treat the episodes in progress as truncated, because the next transitions will not follow on."""
        self._ended[:] = True

    def sample(self, batch_size: int, plan: Sampling) -> Batch:
        """Draw ``batch_size`` transitions: singly, or rounded to whole windows for networks with memory."""
        return self.batch_at(*self._draw(plan.n_windows(batch_size)), plan)

    def _draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The envs and rows of ``count`` transitions, uniformly. At least a quarter of the filled rows are one."""
        if not self._written.any():
            raise ValueError("The replay buffer is empty. Call learn(), or load_replay_buffer(), before train().")
        found, filled = np.empty((2, 0), int), min(self._written.max(), self.n_rows)
        while found.shape[1] < count:
            places = np.array(np.divmod(np.random.randint(self.n_envs * filled, size=2 * count), filled))
            found = np.concatenate([found, places[:, self.acting[places[0], places[1]].any(-1)]], 1)
        return found[0, :count], found[1, :count]

    def batch_at(self, envs: np.ndarray, rows: np.ndarray, plan: Sampling) -> Batch:
        """The batch whose learned parts start at ``rows`` of ``envs``, each ``[B]``."""
        burn_in, length = plan.window or (0, 1)

        def places(offsets: np.ndarray) -> np.ndarray:
            return envs * self.n_rows + (rows + offsets) % self.n_rows

        learned = np.arange(length)[:, None]
        reach = places(learned + np.arange(plan.n_steps)[:, None, None])  # [n_steps, L, B]
        acting, rewards = self._take("acting", reach), self._take("rewards", reach)
        # A return stops for everyone when anyone leaves, so that one row serves all the targets.
        taken = np.logical_and.accumulate((acting >= acting[0]).all(-1))
        rewards = scaled(rewards, plan.reward_scale)
        returns = np.einsum("klb,klbn->nlb", taken * plan.gamma ** np.arange(plan.n_steps)[:, None, None], rewards)
        horizon = taken.sum(0)
        last = places(learned + horizon)
        discounts = (self._take("acting", last) | self._take("truncated", last)).transpose(
            2, 0, 1
        ) * plan.gamma**horizon
        weights = (acting[0] / np.maximum(acting[0].sum((0, 1)), 1)).transpose(2, 0, 1)

        if plan.window is None:
            now, ahead, bootstrap_rows = self._steps(reach[0], 0, plan), self._steps(last, 0, plan), None
        else:
            ahead = self._steps(places(np.arange(-burn_in, length + plan.n_steps)[:, None]), burn_in, plan)
            features, masks, actions = (part[: burn_in + length] for part in ahead[:3])
            present, starts = (part[:, : burn_in + length] for part in (ahead.present, ahead.starts))
            now = Steps(features, masks, actions, present, starts, burn_in)
            bootstrap_rows = plan.tensor(learned + horizon)
        floats = plan.tensor(np.array([returns, discounts, weights], np.float32))
        return Batch(now, ahead, bootstrap_rows, *floats)

    def _take(self, column: str, places: np.ndarray) -> np.ndarray:
        array = getattr(self, column)
        return array.reshape(self.n_envs * self.n_rows, array.shape[-1]).take(places, 0)

    def _steps(self, places: np.ndarray, burn_in: int, plan: Sampling) -> Steps:
        masks, actions, acting, truncated = (
            self._take(column, places) for column in ("masks", "actions", "acting", "truncated")
        )
        features, present = self._features_at(places), (acting | truncated)[None]
        starts = present[0].copy()
        starts[1:] &= ~acting[:-1]
        if truncated.any() and (truncated.any(-1) & acting.any(-1)).any():
            # An agent that was truncated alone is valued as if it had stayed, while the others know that it left.
            present = acting | (truncated & truncated.transpose(2, 0, 1)[..., None])
        masks |= ~present.any((0, -1))[..., None]  # A row that was never written would allow nothing.
        features = features if plan.normalizer is None else plan.normalizer(features)
        return Steps(
            plan.tensor(features),
            plan.tensor(masks),
            plan.tensor(actions),
            plan.tensor(present.astype(np.float32)),
            torch.from_numpy(starts.transpose(2, 0, 1).copy()),
            burn_in,
        )

    def save(self, path: PathOrFile) -> None:
        """Write the filled rows as a NumPy archive. A failed save leaves the old file whole."""
        filled = {column: getattr(self, column)[:, : self._written.max()] for column in _COLUMNS}
        header: dict[str, Any] = {"format_version": FORMAT_VERSION, "n_rows": self.n_rows, "game": _describe(self.team)}
        with atomic_write(path, "pkl") as file:  # SB3's scripts look for this suffix.
            np.savez(file, **header, **filled, written=self._written, ended=self._ended)

    @classmethod
    def load(cls, path: PathOrFile, team: Team, n_envs: int, upgrade: Callable[[Archive], Archive]) -> Self:
        """:param upgrade: Brings the archive of an earlier format up to this one, but for its images."""
        with reading(path, "pkl", "save_replay_buffer") as file:
            archive = np.lib.npyio.NpzFile(file)
            check_format_version(int(archive["format_version"]))
            upgraded: Archive = {"pixels": None} | upgrade(dict(archive))
            saved = {name: upgraded[name] for name in (*_COLUMNS, "n_rows", "game", "written", "ended")}
        if str(saved["game"]) != _describe(team):
            raise ValueError(
                f"{path} holds another game: {saved['game']}. This model plays: {_describe(team)}. Load it into a "
                "model of the game that it came from."
            )
        if len(saved["written"]) != n_envs:
            raise ValueError(
                f"{path} was filled by {len(saved['written'])} envs, but this model has {n_envs}. Give it as many."
            )
        buffer = cls(int(saved["n_rows"]) * n_envs, team, n_envs)
        buffer._written, buffer._ended = saved["written"], saved["ended"]
        if saved["pixels"] is None:
            saved["features"], saved["pixels"] = buffer._split(saved["features"])
        for column in _COLUMNS:
            getattr(buffer, column)[:, : saved[column].shape[1]] = saved[column]
        return buffer


def _describe(team: Team) -> str:
    agents = (
        f"{agent} ({width(member.features)} features, {type(member.actions.space).__name__} {member.actions.width})"
        for agent, member in zip(team.agents, team.members, strict=True)
    )
    return f"{', '.join(agents)} and a state of {team.n_features - team.n_observed} features"
