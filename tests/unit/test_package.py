"""The shape of the package."""

import ast
import subprocess
import sys
import zipfile
from pathlib import Path

from abupdate.build.image import workspace

CHECKOUT = Path(__file__).parents[2]
PACKAGE = CHECKOUT / "updater/abupdate"
# Each may import only those after it.
LAYERS = [
    "cli",
    "vm",
    "build",
    "host",
    "fleet",
    "device",
    "boot",
    "disk",
    "release",
    "delta",
    "tree",
    "signing",
    "net",
]
MAY_IMPORT = {name: set(LAYERS[at + 1 :]) for at, name in enumerate(LAYERS)}


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for parts in ((prefix + alias.name).split(".") for alias in node.names):
                if parts[0] == "abupdate" and parts[1:] and parts[1] in MAY_IMPORT:
                    yield parts[1]


def test_imports_run_one_way():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(MAY_IMPORT)
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__main__.py"}:
        own = path.relative_to(PACKAGE).parts[0]
        assert set(imported_packages(path)) - {own} <= MAY_IMPORT.get(own, set()), path


def test_status_loads_no_heavy_library():
    script = "import sys, abupdate.cli.device, abupdate.device.status; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert not {"cryptography", "hashlib", "numpy", "zstandard", "ssl"} & set(loaded.stdout.split())


def test_the_wheel_carries_all_that_a_build_needs(tmp_path):
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(command, cwd=CHECKOUT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        carried = set(wheel.namelist())
    for source in workspace.sources():
        prefix = Path("" if source.name == "abupdate" else "abupdate/build/appliance")
        for path in source.rglob("*") if source.is_dir() else [source]:
            if path.is_file() and "__pycache__" not in path.parts:
                assert str(prefix / path.relative_to(source.parent)) in carried
