"""The replay buffer: one ring of rows for each env, from which windows are drawn."""

import operator
import warnings
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from sb3_stateful._files import FORMAT_VERSION, PathOrFile, atomic_write, check_format_version, reading
from sb3_stateful._memory import describe_excess
from sb3_stateful._unpickling import untrusted
from sb3_stateful.data.adding import StepWriter
from sb3_stateful.data.batches import BatchReader
from sb3_stateful.data.packing import Packing
from sb3_stateful.data.windows import Batch, Sampling
from sb3_stateful.envs.games import Game, Observed
from sb3_stateful.envs.spaces import able_to_hold, n_bytes, storage
from sb3_stateful.envs.team import Team, width

COLUMNS = ("masks", "actions", "rewards", "acting", "truncated")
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
        self.packing = Packing(game)
        self.row_bytes = n_bytes(self.packing.space) + 4 * team.n_axes + 6 * team.n_agents + team.mask_width
        # Memory is taken only as rows are written, so a buffer that is never filled may be larger than the machine.
        excess = describe_excess("a full replay", self.n_rows * n_envs * self.row_bytes, {"buffer_size": buffer_size})
        rows = n_envs, self.n_rows
        try:
            self.observations = storage(self.packing.space, *rows)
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
        self._writer: StepWriter | None = None
        self.written = np.zeros(n_envs, np.int64)
        """How many rows each env has had, those that have since been overwritten included."""
        self.ended = np.ones(n_envs, bool)

    @property
    def buffer_size(self) -> int:
        """As in SB3, the rows of one env."""
        return self.n_rows

    def size(self) -> int:
        """The number of transitions held, over all envs."""
        return int(self.acting[:, : self.written.max()].any(-1).sum())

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
        if self._writer is None or not self.is_in(self._writer.memory):
            if not self.written[0]:
                self.observations = able_to_hold(self.observations, self.packing.packed(observed.observations))
            self._writer = StepWriter(self)
        self._writer.write(observed, after, starts, dones, goes_on, actions, rewards)

    def memory(self) -> tuple[np.ndarray, ...]:
        """Every array. A kernel that is bound to them serves until one is replaced."""
        return *self.columns(), self.written, self.ended, *self.observations.values()

    def is_in(self, memory: tuple[np.ndarray, ...]) -> bool:
        return all(map(operator.is_, self.memory(), memory))

    def columns(self) -> tuple[np.ndarray, ...]:
        return self.masks, self.actions, self.rewards, self.acting, self.truncated

    def end_episodes(self) -> None:
        """Treat the episodes in progress as truncated, because the next transitions will not follow on."""
        self.ended[:] = True

    def sample(self, batch_size: int, plan: Sampling) -> Batch:
        """Draw ``batch_size`` transitions: singly, or rounded to whole windows for networks with memory."""
        return BatchReader(self, plan.n_windows(batch_size), plan).sample(plan)

    def batch_at(self, envs: np.ndarray, rows: np.ndarray, plan: Sampling) -> Batch:
        """The batch whose learned parts start at ``rows`` of ``envs``, each ``[B]``."""
        reader = BatchReader(self, len(envs), plan)
        reader.envs[:] = np.arange(self.n_envs)[envs]
        reader.rows[:] = rows
        return reader.read(plan)

    def _archived(self) -> dict[str, np.ndarray]:
        observed = {f"observations_{index}": part for index, part in enumerate(self.observations.values())}
        return observed | {name: getattr(self, name) for name in COLUMNS}

    def save(self, path: PathOrFile) -> None:
        """Write the filled rows as a NumPy archive. A failed save leaves the old file whole."""
        filled: Any = {name: column[:, : self.written.max()] for name, column in self._archived().items()}
        filled |= {"format_version": FORMAT_VERSION, "n_rows": self.n_rows, "game": _describe(self.game.team)}
        with atomic_write(path, "pkl") as file:  # SB3's scripts look for this suffix.
            np.savez(file, **filled, written=self.written, ended=self.ended)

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
        buffer.written[:] = written if is_same_ring else written.clip(max=min(n_rows, buffer.n_rows))
        buffer.ended[:] = saved["ended"]
        parts = {key: saved[f"observations_{index}"] for index, key in enumerate(buffer.observations)}
        buffer.observations = able_to_hold(buffer.observations, parts)
        for env, n_kept in enumerate(buffer.written.clip(max=n_rows)):
            rows = slice(n_kept) if is_same_ring else np.arange(written[env] - n_kept, written[env]) % n_rows
            for name, column in buffer._archived().items():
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
