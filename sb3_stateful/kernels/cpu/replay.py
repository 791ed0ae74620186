"""Writing to the replay buffer and reading from it. Its columns are ``[n_envs, n_rows, ...]``.

A *place* is ``env * n_rows + row``. Observations come as tuples of their parts' bytes.
"""

from typing import Any

from sb3_stateful.kernels.cpu.jit import Array, inlined, kernel


@inlined
def _copy(target: Array, source: Array) -> None:
    for i in range(len(target)):
        target[i] = source[i]


@inlined
def _differ(first: Array, second: Array) -> bool:
    found = False
    for i in range(len(first)):
        found |= first[i] != second[i]
    return found


@kernel
def add(columns: Any, stored: Any, written: Array, ended: Array, before: Any, after: Any, step: Any) -> None:
    """Store one transition for each env, and close its run with a row in which nobody acts."""
    masks, actions, rewards, acting, truncated = columns
    starts, dones, masks_before, masks_after, acted, goes_on, chosen, earned = step
    n_envs, n_rows, n_agents = acting.shape
    for env in range(n_envs):
        is_new_run = ended[env] or starts[env]
        for part in range(len(stored)):
            is_new_run |= _differ(stored[part][env, (written[env] - 1) % n_rows], before[part][env])
        written[env] += 2 if is_new_run else 1
        ended[env] = dones[env]
        row = (written[env] - 2) % n_rows
        closing = (written[env] - 1) % n_rows
        for part in range(len(stored)):
            _copy(stored[part][env, row], before[part][env])
            _copy(stored[part][env, closing], after[part][env])
        _copy(masks[env, row], masks_before[env])
        _copy(masks[env, closing], masks_after[env])
        for axis in range(actions.shape[2]):
            actions[env, row, axis] = chosen[env, axis]
            actions[env, closing, axis] = 0
        for agent in range(n_agents):
            rewards[env, row, agent] = earned[env, agent]
            rewards[env, closing, agent] = 0
            acting[env, row, agent] = acted[env, agent]
            acting[env, closing, agent] = False
            truncated[env, row, agent] &= not (acted[env, agent] or is_new_run)
            truncated[env, closing, agent] = goes_on[env, agent]


@kernel
def draw(acting: Array, written: Array, uniform: Array, envs: Array, rows: Array, n_found: Array) -> None:
    """Go on filling ``envs`` and ``rows`` with those of transitions, and count them in ``n_found``, ``[1]``."""
    n_filled = 0
    for count in written:
        n_filled = max(n_filled, min(count, acting.shape[1]))
    for number in uniform:
        b = n_found[0]
        if b == len(envs) or not n_filled:
            break
        envs[b], rows[b] = divmod(int(number * len(acting) * n_filled), n_filled)
        for agent in range(acting.shape[2]):
            if acting[envs[b], rows[b], agent]:
                n_found[0] = b + 1


@kernel
def targets(columns: Any, envs: Array, rows: Array, n_steps: int, settings: Array, out: Array, ahead: Array) -> None:
    """The returns, discounts and weights, ``[3, N, L, B]``, and how far ``ahead`` of its row each window bootstraps.

    :param settings: The discount, the limit of a reward, and then what each agent's is divided by.
    """
    _, _, rewards, acting, truncated = columns
    gamma = settings[0]
    limit = settings[1]
    scales = settings[2:]
    _, n_rows, n_agents = acting.shape
    returns = out[0]
    discounts = out[1]
    weights = out[2]
    length, n_windows = ahead.shape
    for agent in range(n_agents):
        n_acted = 0
        for t in range(length):
            for b in range(n_windows):
                env = envs[b]
                first = row = (rows[b] + t) % n_rows
                total = 0.0
                discount = 1.0
                ahead[t, b] = t
                for _step in range(n_steps):
                    # A return stops for everyone when anyone leaves, so that one row serves all the targets.
                    has_left = False
                    for other in range(n_agents):
                        has_left |= acting[env, first, other] and not acting[env, row, other]
                    if has_left:
                        break
                    total += discount * min(max(rewards[env, row, agent] / scales[agent], -limit), limit)
                    discount *= gamma
                    ahead[t, b] += 1
                    row = (row + 1) % n_rows
                returns[agent, t, b] = total
                discounts[agent, t, b] = discount if acting[env, row, agent] or truncated[env, row, agent] else 0
                weights[agent, t, b] = acting[env, first, agent]
                n_acted += acting[env, first, agent]
        for t in range(length):
            for b in range(n_windows):
                weights[agent, t, b] /= max(n_acted, 1)


@kernel
def steps(columns: Any, envs: Array, rows: Array, offsets: Array, encoding: Any, out: Any) -> None:
    """Read the rows that lie ``offsets``, ``[T, B]``, after ``rows``.

    :param encoding: For each column of an encoded action: its axis, its choice or else -1, and its agent.
    :param out: Its last, ``[1]``, is whether an agent was truncated in one of the rows while another acted.
    """
    masks, actions, _, acting, truncated = columns
    axes, choices, owners = encoding
    places, legal, taken, encoded, present, starts, has_lone_truncation = out
    _, n_rows, n_agents = acting.shape
    has_lone_truncation[0] = False
    for t in range(len(offsets)):
        for b in range(len(envs)):
            env = envs[b]
            row = (rows[b] + offsets[t, b]) % n_rows
            places[t, b] = env * n_rows + row
            anyone_acts = anyone_is_truncated = False
            for agent in range(n_agents):
                is_present = acting[env, row, agent] or truncated[env, row, agent]
                present[0, t, b, agent] = is_present
                starts[agent, t, b] = is_present and not (t > 0 and acting[env, (row - 1) % n_rows, agent])
                anyone_acts |= acting[env, row, agent]
                anyone_is_truncated |= truncated[env, row, agent]
            has_lone_truncation[0] |= anyone_acts and anyone_is_truncated
            is_blank = not (anyone_acts or anyone_is_truncated)  # A row that was never written would allow nothing.
            for i in range(masks.shape[2]):
                legal[t, b, i] = masks[env, row, i] | is_blank
            _copy(taken[t, b], actions[env, row])
            for i in range(len(axes)):
                value = actions[env, row, axes[i]]
                encoded[t, b, i] = (value if choices[i] < 0 else value == choices[i]) * acting[env, row, owners[i]]


@kernel
def take(stored: Array, places: Array, out: Array) -> None:
    """The bytes of one part of the observations, ``[T, B, n_bytes]``."""
    n_rows = stored.shape[1]
    for t in range(len(places)):
        for b in range(places.shape[1]):
            _copy(out[t, b], stored[places[t, b] // n_rows, places[t, b] % n_rows])
