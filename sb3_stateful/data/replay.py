"""The replay buffer: one ring of rows for each env, from which windows are drawn."""

import warnings
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch.utils._pytree import tree_map

from sb3_stateful._files import FORMAT_VERSION, PathOrFile, atomic_write, check_format_version, reading
from sb3_stateful._memory import describe_excess
from sb3_stateful._unpickling import untrusted
from sb3_stateful.data.packing import Packing
from sb3_stateful.data.windows import Batch, Sampling, Steps, scaled
from sb3_stateful.envs.games import Game, Observed
from sb3_stateful.envs.spaces import able_to_hold, n_bytes, storage
from sb3_stateful.envs.team import Team, width

_COLUMNS = ("masks", "actions", "rewards", "acting", "truncated")
_LEAST_ROWS = 4  # A step that only resets takes two rows, and must leave a transition's two beside them.

Archive = dict[str, Any]


class ReplayBuffer:
    """Each observation is stored once: a transition's next observation is the next row.

    Every run of transitions is closed by a row in which nobody acts. That row holds the episode's final
    observation, or for now the newest one. So whatever a window crosses, be it an episode's end or the seam
    of the ring, state resets there and no return reaches over it.

    :param buffer_size: The number of rows, over all envs. An episode takes one more than its length.
    """

    def __init__(self, buffer_size: int, game: Game, n_envs: int) -> None:
        team = game.team
        self.game = game
        self.n_envs = n_envs
        self.n_rows = max(buffer_size // n_envs, _LEAST_ROWS)
        self._packing = Packing(game)
        self.row_bytes = n_bytes(self._packing.space) + 4 * team.n_axes + 6 * team.n_agents + team.mask_width
        # Memory is taken only as rows are written, so a buffer that is never filled may be larger than the machine.
        excess = describe_excess("a full replay", self.n_rows * n_envs * self.row_bytes, {"buffer_size": buffer_size})
        rows = n_envs, self.n_rows
        try:
            self.observations = storage(self._packing.space, *rows)
            self.masks = np.zeros((*rows, team.mask_width), bool)
            self.actions = np.zeros((*rows, team.n_axes), np.float32)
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

    @property
    def buffer_size(self) -> int:
        """As in SB3, the rows of one env."""
        return self.n_rows

    def size(self) -> int:
        """The number of transitions held, over all envs."""
        return int(self.acting[:, : self._written.max()].any(-1).sum())

    def add(
        self,
        observed: Observed,
        starts: np.ndarray,
        actions: np.ndarray,
        rewards: np.ndarray,
        after: Observed,
        goes_on: np.ndarray,
        dones: np.ndarray,
    ) -> None:
        """Store one transition for each env. Where it does not follow on from the last, that one counts as truncated.

        :param starts: bool ``[n_envs]``, set where ``observed`` is an episode's first.
        :param after: What the step led to, which is the final observation where ``dones`` is set.
        :param goes_on: bool ``[n_envs, N]``, set for agents that are still acting, or have just been truncated.
        """
        envs = np.arange(self.n_envs)
        parts = self._packing.packed(observed.observations)
        if not self._written[0]:
            self.observations = able_to_hold(self.observations, parts)
        newest = envs, (self._written - 1) % self.n_rows
        is_new_run = self._ended | starts
        for key, stored in self.observations.items():
            is_new_run |= (stored[newest] != parts[key]).reshape(self.n_envs, -1).any(1)
        written = self._written + 1 + is_new_run
        row = envs, (written - 2) % self.n_rows
        closing = envs, (written - 1) % self.n_rows
        # A row counts once someone acts in it. That comes last, so Ctrl-C cannot leave half a transition.
        self.acting[closing] = self.acting[row] = self.actions[closing] = self.rewards[closing] = 0
        self._write(closing, self._packing.packed(after.observations), after.masks)
        self._write(row, parts, observed.masks)
        self.truncated[closing] = goes_on
        self.actions[row] = actions
        self.rewards[row] = rewards
        self.truncated[row] &= ~(observed.acting | is_new_run[:, None])
        self._written = written
        self._ended = np.array(dones, bool)
        self.acting[row] = observed.acting

    def _write(self, place: Any, parts: dict[Any, np.ndarray], masks: np.ndarray | None) -> None:
        for key, stored in self.observations.items():
            stored[place] = parts[key]
        self.masks[place] = True if masks is None else masks

    def end_episodes(self) -> None:
        """Treat the episodes in progress as truncated, because the next transitions will not follow on."""
        self._ended[:] = True

    def sample(self, batch_size: int, plan: Sampling) -> Batch:
        """Draw ``batch_size`` transitions: singly, or rounded to whole windows for networks with memory."""
        return self.batch_at(*self._draw(plan.n_windows(batch_size)), plan)

    def _draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The envs and rows of ``count`` transitions, uniformly."""
        found = np.empty((2, 0), int)
        filled = min(self._written.max(), self.n_rows)
        while found.shape[1] < count:
            if not found.size and not (self.acting[:, :_LEAST_ROWS].any() or self.size()):
                raise ValueError(
                    "The replay buffer is empty. Call learn(), or load_replay_buffer(), before train(), and make "
                    "buffer_size several times the number of envs."
                )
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
        acting = self._take(self.acting, reach)
        # A return stops for everyone when anyone leaves, so that one row serves all the targets.
        taken = np.logical_and.accumulate((acting >= acting[0]).all(-1))
        rewards = scaled(self._take(self.rewards, reach), plan.reward_scale)
        returns = np.einsum("klb,klbn->nlb", taken * plan.gamma ** np.arange(plan.n_steps)[:, None, None], rewards)
        horizon = taken.sum(0)
        last = places(learned + horizon)
        has_value = self._take(self.acting, last) | self._take(self.truncated, last)
        discounts = has_value.transpose(2, 0, 1) * plan.gamma**horizon
        weights = (acting[0] / np.maximum(acting[0].sum((0, 1)), 1)).transpose(2, 0, 1)
        floats = plan.tensor(np.array([returns, discounts, weights], np.float32))

        if plan.window is None:
            return Batch(self._steps(reach[0], 0, plan), self._steps(last, 0, plan), None, *floats)
        ahead = self._steps(places(np.arange(-burn_in, length + plan.n_steps)[:, None]), burn_in, plan)
        by_step = tree_map(lambda part: part[: burn_in + length], ahead[:4])
        by_agent = (part[:, : burn_in + length] for part in (ahead.present, ahead.starts))
        return Batch(Steps(*by_step, *by_agent, burn_in), ahead, plan.tensor(learned + horizon), *floats)  # type: ignore[call-arg]

    def _take(self, column: np.ndarray, places: np.ndarray) -> np.ndarray:
        return column.reshape(self.n_envs * self.n_rows, *column.shape[2:]).take(places, 0)

    def _steps(self, places: np.ndarray, burn_in: int, plan: Sampling) -> Steps:
        columns = self.masks, self.actions, self.acting, self.truncated
        masks, actions, acting, truncated = (self._take(column, places) for column in columns)
        present = (acting | truncated)[None]
        starts = present[0].copy()
        starts[1:] &= ~acting[:-1]
        if truncated.any() and (truncated.any(-1) & acting.any(-1)).any():
            # An agent that was truncated alone is valued as if it had stayed, while the others know that it left.
            present = acting | (truncated & truncated.transpose(2, 0, 1)[..., None])
        is_written = present.any((0, -1))
        masks |= ~is_written[..., None]  # A row that was never written would allow nothing.
        parts = {key: self._take(stored, places) for key, stored in self.observations.items()}
        observations = self._packing.unpacked(parts, plan.statistics)
        arrays = observations, masks, actions, self._packing.encoded(actions, acting), present.astype(np.float32)
        return Steps(*map(plan.tensor, arrays), torch.from_numpy(starts.transpose(2, 0, 1).copy()), burn_in)  # type: ignore[call-arg]

    def _columns(self) -> dict[str, np.ndarray]:
        observed = {f"observations_{index}": part for index, part in enumerate(self.observations.values())}
        return observed | {name: getattr(self, name) for name in _COLUMNS}

    def save(self, path: PathOrFile) -> None:
        """Write the filled rows as a NumPy archive. A failed save leaves the old file whole."""
        filled: Any = {name: column[:, : self._written.max()] for name, column in self._columns().items()}
        filled |= {"format_version": FORMAT_VERSION, "n_rows": self.n_rows, "game": _describe(self.game.team)}
        with atomic_write(path, "pkl") as file:  # SB3's scripts look for this suffix.
            np.savez(file, **filled, written=self._written, ended=self._ended)

    @classmethod
    def load(
        cls,
        path: PathOrFile,
        game: Game,
        n_envs: int,
        upgrade: Callable[[Archive, Game], Archive],
        buffer_size: int | None = None,
        trusted: bool = False,
    ) -> Self:
        """
        :param upgrade: Brings the archive of an earlier format up to this one.
        :param buffer_size: By default the file's. A smaller one keeps the newest rows.
        """
        with reading(path, "pkl", "save_replay_buffer") as file:
            archive = np.lib.npyio.NpzFile(file, allow_pickle=trusted)
            saved = {name: _array_in(archive, name, path) for name in archive}
            check_format_version(int(saved["format_version"]))
            description = saved["game"]
            written = saved["written"]
        if str(description) != _describe(game.team):
            raise ValueError(
                f"{path} holds another game: {description}. This model plays: {_describe(game.team)}. Load it into a "
                "model of the game that it came from."
            )
        if len(written) != n_envs:
            raise ValueError(
                f"The replay was filled by {len(written)} envs, but this model has {n_envs}. Give as many."
            )
        saved = upgrade(saved, game)
        n_rows = int(saved["n_rows"])
        buffer = cls(buffer_size or n_rows * n_envs, game, n_envs)
        is_same_ring = buffer.n_rows == n_rows
        buffer._written = written if is_same_ring else written.clip(max=min(n_rows, buffer.n_rows))
        buffer._ended = saved["ended"]
        parts = {key: saved[f"observations_{index}"] for index, key in enumerate(buffer.observations)}
        buffer.observations = able_to_hold(buffer.observations, parts)
        for env, n_kept in enumerate(buffer._written.clip(max=n_rows)):
            rows = slice(n_kept) if is_same_ring else np.arange(written[env] - n_kept, written[env]) % n_rows
            for name, column in buffer._columns().items():
                column[env, :n_kept] = saved[name][env, rows]
        return buffer


def _array_in(archive: Any, name: str, path: PathOrFile) -> np.ndarray:
    try:
        return archive[name]
    except ValueError as error:
        if "allow_pickle" in str(error):
            raise untrusted(f"The entry {name!r} of {path}", "it is a pickle") from None
        raise


def _describe(team: Team) -> str:
    agents = (
        f"{agent} ({width(member.features)} features, {type(member.actions.space).__name__} {member.actions.width})"
        for agent, member in zip(team.agents, team.members, strict=True)
    )
    return f"{', '.join(agents)} and a state of {team.n_features - team.n_observed} features"
