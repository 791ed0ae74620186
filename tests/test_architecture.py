import ast
from pathlib import Path

import pytest

import sb3_stateful

ROOT = Path(sb3_stateful.__file__).parent
# A part may import those on lower levels, but not its neighbours. Modules named `_x` serve every level above 0.
LEVELS = [
    ["kernels"],
    ["cores", "masking"],
    ["policies", "wrappers"],
    ["ppo", "maddpg"],
    ["evaluation"],
    ["diagnostics", "export", "zoo"],
]
LEVEL = {part: level for level, parts in enumerate(LEVELS) for part in parts}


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
