"""The shape of the package."""

import ast
import graphlib
import re
import subprocess
import sys
import zipfile
from pathlib import Path

from abupdate.boot import entries
from abupdate.build.mkosi import workspace
from abupdate.disk import initrd
from abupdate.errors import Code

CHECKOUT = Path(__file__).parents[2]
PACKAGE = CHECKOUT / "updater/abupdate"
# Each may import only those after it.
LAYERS = """
    cli vm remote fleet publish factory build encode host pi api service sources device boot disk release
    delta tree signing net
""".split()  # noqa: SIM905
MAY_IMPORT = {name: set(LAYERS[at + 1 :]) for at, name in enumerate(LAYERS)}

NOT_SHIPPED = {"build", "encode", "factory", "fleet", "host", "pi", "publish", "remote", "vm"}
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in PACKAGE.rglob("*.py")
    if "files" not in path.parts and path.stem != "__main__"
}


def package_of(module):
    return [*module.split("."), ""][1]


def imports(module):
    """Those inside functions too."""
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield from {inner if inner in MODULES else node.module} & MODULES.keys()
        elif isinstance(node, ast.Import):
            yield from {alias.name for alias in node.names} & MODULES.keys()


def test_imports_run_one_way():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(MAY_IMPORT)
    for module in MODULES:
        own = package_of(module)
        used = set(map(package_of, imports(module))) & set(LAYERS) - {own}
        assert used <= MAY_IMPORT.get(own, set()), module


def test_imports_run_one_way_between_the_folders_of_a_package():
    """A module beside the folders counts as one of them."""
    graph = {}
    for module in MODULES:
        package, room = module.split(".")[:2], ".".join(module.split(".")[:3])
        used = {".".join(name.split(".")[:3]) for name in imports(module) if name.split(".")[:2] == package}
        graph.setdefault(room, set()).update(used - {room, ".".join(package)})
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)

    rooms = {room.split(".")[2]: used for room, used in graph.items() if room.startswith("abupdate.device.")}
    rows = [{"install"}, {"lifecycle", "backup"}, {"storage", "etc", "userdata", "setup"}, {"record"}]
    assert set(rooms) == set().union(*rows)
    for at, row in enumerate(rows):
        below = {f"abupdate.device.{name}" for lower in rows[at + 1 :] for name in lower}
        assert [name for name in row if not rooms[name] <= below] == []


def test_the_service_is_the_only_way_to_a_device():
    outside = [module for module in MODULES if package_of(module) in ("cli", "api")]
    used = {name for module in outside for name in imports(module) if package_of(name) == "device"}
    assert {name.rpartition(".")[2] for name in used} <= {"outcome", "this_boot", "events", "health"}


def test_the_policy_does_no_input_or_output_and_a_source_changes_no_device():
    def calls(module):
        nodes = (node.func for node in ast.walk(MODULES[module]) if isinstance(node, ast.Call))
        return {getattr(node, "attr", None) or getattr(node, "id", None) for node in nodes}

    assert not {"abupdate.process", "abupdate.device.record.device"} & set(imports("abupdate.service.policy"))
    assert not {"open", "print", "time", "localtime", "monotonic"} & calls("abupdate.service.policy")
    for module in (module for module in MODULES if package_of(module) == "sources"):
        assert "save_state" not in calls(module), module
        assert not [name for name in imports(module) if re.search(r"device\.(?!record)", name)], module


def test_no_modules_import_each_other():
    order = graphlib.TopologicalSorter({module: set(imports(module)) for module in MODULES}).static_order()
    assert set(order) == set(MODULES)


def test_a_device_knows_its_boot_loader_only_by_the_interface():
    users = [module for module in MODULES if package_of(module) in ("device", "sources", "service", "cli")]
    used = {name for module in users for name in imports(module) if package_of(name) == "boot"}
    assert used == {f"abupdate.boot.{name}" for name in ("loader", "deployment", "slots", "boot_set")}


def test_only_the_state_machine_changes_a_trial():
    fields = {"trial", "rejected", "fallback", "tries_used", "tries", "healthy", "failure"}
    writers = {
        module
        for module, tree in MODULES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and package_of(module) not in ("boot", *NOT_SHIPPED)
        if node.attr in ("set_default", "put_first", "set_one_shot")
        or (node.attr in fields and isinstance(node.ctx, ast.Store))
    }
    # The second only notes which set belongs to the trial.
    assert writers == {f"abupdate.device.lifecycle.{name}" for name in ("trial", "boot_sets")}


def test_every_error_has_a_code_and_the_docs_explain_each():
    raised = [
        (module, node)
        for module, tree in MODULES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Error"
    ]
    assert len(raised) > 100
    lacking = [(module, n.lineno) for module, n in raised if "code" not in [word.arg for word in n.keywords]]
    assert not lacking
    listed = re.findall(r"^\| `([a-z-]+)` \|", (CHECKOUT / "docs/troubleshooting.md").read_text(), re.M)
    assert sorted(listed) == sorted(Code)


def test_the_initrd_uses_the_names_that_the_updater_does():
    folder = CHECKOUT / "mkosi.images/initrd"
    scripts = "".join(path.read_text() for path in [folder / "init", *folder.glob("scripts/*")])
    code = re.sub(r"(?m)^\s*#.*", "", scripts)
    for name, value in vars(initrd).items():
        if name.isupper():
            assert re.search(rf"([/=,]| in [a-z -]*|grep -qx ){re.escape(value)}(?![a-z-])", code), name
    demoted, committed = (
        entries.SORT_KEYS[entries.DeploymentState[name]] for name in ("DEMOTED", "COMMITTED")
    )
    assert f"printf {demoted} | dd" in code
    assert f'$2 == "{committed}"' in code


def test_status_loads_no_heavy_library():
    script = "import sys, abupdate.cli.device, abupdate.service.status; print(*sys.modules)"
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
