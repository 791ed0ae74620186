import ast
import importlib
import inspect
from pathlib import Path

import pytest

import sb3_stateful

ROOT = Path(sb3_stateful.__file__).parent
# A part may import those on lower levels, but not its neighbours. Modules named `_x` serve every level above 0.
LEVELS = [
    ["kernels"],
    ["cores", "masking"],
    ["envs"],
    ["data", "plans", "wrappers"],
    ["networks"],
    ["compat"],
    ["policies", "training"],
    ["algorithms"],
    ["evaluation", "rating"],
    ["diagnostics", "export", "zoo"],
    ["selftest"],
]
LEVEL = {part: level for level, parts in enumerate(LEVELS) for part in parts}

# Saved files name these classes by these modules, so none of them may ever move.
PERMANENT_MODULES = {
    "algorithms.dqn": "StatefulDQN",
    "algorithms.maddpg": "MADDPG MATD3",
    "algorithms.mappo": "MAPPO",
    "algorithms.policy_classes": "PopSANActorPolicy",
    "algorithms.ppo": "StatefulPPO",
    "algorithms.sac": "StatefulSAC",
    "algorithms.td3": "StatefulTD3",
    "cores.attention": "AttentionCore",
    "cores.base": "Core Unrolled",
    "cores.decoders": "Decoder PopulationDecoder MembraneDecoder",
    "cores.encoders": "Encoder DirectEncoder PopulationEncoder RateEncoder",
    "cores.gated": "GRUCore LSTMCore",
    "cores.linear": "LRUCore MinGRUCore",
    "cores.matrix": "MatrixCore",
    "cores.mlp": "MLPCore",
    "cores.snntorch_core": "SnnTorchCore",
    "cores.spiking": "SpikingCore",
    "envs.multi_agent": "MultiAgentEnv",
    "envs.team": "Team",
    "evaluation": "EvalCallback",
    "masking.categorical": "MaskedCategorical",
    "networks.boards": "BoardExtractor",
    "networks.features": "DictExtractor",
    "networks.symbols": "SymbolExtractor",
    "policies.feed_forward": "FeedForwardPolicy",
    "policies.popsan": "PopSANPolicy PopSANSACPolicy PopSANTD3Policy SpikingDQNPolicy",
    "policies.recurrent": "RecurrentPolicy",
    "policies.spiking": "SpikingPolicy",
    "training.firing": "FiringRateCallback",
    "wrappers": "MaskInObservation PadSequences PreviousActionReward",
}


def test_every_public_class_is_where_files_look_for_it_and_shows_its_source():
    pinned = set()
    for module, names in PERMANENT_MODULES.items():
        for name in names.split():
            pinned.add(cls := getattr(importlib.import_module(f"sb3_stateful.{module}"), name))
            assert f"class {name}" in inspect.getsource(cls)
    public = [getattr(module, name) for module in (sb3_stateful, sb3_stateful.cores) for name in module.__all__]
    assert {each for each in public if inspect.isclass(each)} <= pinned


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (f"{prefix}{alias.name}".split(".") for alias in node.names)
            yield from (name[1] for name in names if name[0] == "sb3_stateful" and len(name) > 1)


@pytest.mark.parametrize(
    "part", sorted({path.stem for path in ROOT.iterdir() if path.stem not in ("py", "__init__", "__pycache__")})
)
def test_imports_point_one_way(part):
    for path in [*ROOT.glob(f"{part}.py"), *ROOT.glob(f"{part}/**/*.py")]:
        for other in set(imported_parts(path)) - {part}:
            if other.startswith("_"):
                assert part != "kernels", f"{path} imports {other}"
            else:
                assert LEVEL.get(other, len(LEVELS)) < LEVEL.get(part, 0), f"{path} imports {other}"
