"""Write ``hyperparams/TASK/VARIANT.yml`` for RL Zoo from ``settings/``, so that the two cannot differ.

    python -m benchmarks.hyperparams

A task is left out if its env has no Gymnasium id, and a variant if it does not use one of our policies, or if a
function builds its model.
"""

from pathlib import Path
from typing import Any

import yaml

from benchmarks.experiments import Settings, all_tasks, load_settings

FOLDER = Path(__file__).parents[1] / "hyperparams"

_ZOO_ENVS = {
    "benchmarks.envs:cartpole_no_vel": "CartPoleNoVel-v1",
    "benchmarks.envs:pendulum_no_vel": "PendulumNoVel-v1",
    "benchmarks.envs:popgym": "popgym-{name}-v0",
}
# Dotted paths, which the Zoo's own ppo_lstm takes too. MlpLstmPolicy is RecurrentPolicy with its defaults.
_POLICIES = {
    "MlpLstmPolicy": "sb3_stateful:RecurrentPolicy",
    "RecurrentPolicy": "sb3_stateful:RecurrentPolicy",
    "SpikingPolicy": "sb3_stateful:SpikingPolicy",
}


def _plain(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if value.keys() == {"linear"}:
        return f"lin_{value['linear']}"
    if value.keys() == {"ref"}:
        module, _, name = value["ref"].partition(":")
        if module != "torch.nn":
            raise ValueError(f"YAML can name an activation, but not {value['ref']}.")
        return name.lower()
    return {key: _plain(item) for key, item in value.items()}


def zoo_file(path: Path, settings: Settings) -> str | None:
    """The text for ``path``, or ``None`` if the Zoo cannot run these settings."""
    env = _ZOO_ENVS.get(settings["env"], settings["env"]).format(**settings.get("env_kwargs", {}))
    policy = _POLICIES.get(settings["policy"], settings["policy"])
    package, _, algorithm = settings["algorithm"].partition(":")
    is_built = algorithm.rpartition(".")[2].islower()
    if ":" in env or not policy.startswith("sb3_stateful:") or algorithm.startswith("MA") or is_built:
        return None
    table = {"policy": policy.replace(":", "."), "n_timesteps": settings["steps"], "n_envs": settings["n_envs"]}
    if "normalize" in settings:
        table["normalize"] = settings["normalize"] or True
    if "callback" in settings:
        table["callback"] = settings["callback"].replace(":", ".")
    if "env_kwargs" in settings and settings["env"] not in _ZOO_ENVS:
        table["env_kwargs"] = settings["env_kwargs"]

    is_ours = package == "sb3_stateful"
    launch = (
        f"{'sb3_stateful.zoo train' if is_ours else 'rl_zoo3.train'} --algo {algorithm.lower().replace('ful', 'ful_')}"
    )
    packages = " --gym-packages popgym" if env.startswith("popgym-") else ""
    command = f"python -m {launch} --env {env}{packages} -conf {path.relative_to(FOLDER.parent).as_posix()}"
    return f"# {command}\n{yaml.safe_dump({env: table | _plain(settings['model'])}, sort_keys=False)}"


def zoo_files() -> dict[Path, str]:
    paths = {
        FOLDER / task / f"{variant}.yml": load_settings(task, variant)
        for task, table in all_tasks().items()
        for variant in table["variants"]
    }
    return {path: text for path, settings in paths.items() if (text := zoo_file(path, settings))}


def main() -> None:
    files = zoo_files()
    for stale in set(FOLDER.glob("*/*.yml")) - files.keys():
        stale.unlink()
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


if __name__ == "__main__":
    main()
