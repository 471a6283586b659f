"""The layers keep to themselves."""

import ast
import graphlib
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from support import c_programs, needs
from support.c_programs import ROOT

import jaccl

CSRC = ROOT / "csrc"
C_FILES = {path.relative_to(CSRC).as_posix(): path.read_text() for path in CSRC.rglob("*.[ch]")}
# What each layer may include, besides itself.
ENGINE_NEEDS = ("base/", "kernels/", "links/link.h", "engine/schedules/")
BENEATH = {
    "base/": (),
    "verbs/": ("base/",),
    "emulator/": ("base/", "verbs/"),
    "kernels/": ("base/",),
    "links/": ("base/", "verbs/", "kernels/"),
    "engine/schedules/": ("base/",),
    "engine/core/": ENGINE_NEEDS,
    "engine/progress/": (*ENGINE_NEEDS, "engine/core/"),
    "engine/control/": (*ENGINE_NEEDS, "engine/core/", "engine/progress/"),
    "api/": (*ENGINE_NEEDS, "engine/"),
    "watching/": ("base/", "engine/core/", "engine/control/status.h", "api/jaccl.h"),
    # Only this binding makes links, since connecting is done in Python.
    "bindings/python/": (
        "base/",
        "verbs/",
        "links/",
        "api/jaccl.h",
        "api/connect.h",
        "watching/reporter.h",
    ),
    "bindings/mlx/": ("base/", "api/jaccl.h"),
}
MAX_LINES = 500
MAX_FILES_IN_A_CIRCLE = 3


def layer_of(name):
    (layer,) = [layer for layer in BENEATH if name.startswith(layer)]
    return layer


def includes(text):
    return re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', text, re.MULTILINE)


def includers(prefix):
    return {
        name
        for name, text in C_FILES.items()
        if any(header.startswith(prefix) for header in includes(text))
    }


def exported_symbols(library):
    (path,) = Path(jaccl.__file__).parent.glob(f"{library}.*so")
    flags = ["-gU"] if sys.platform == "darwin" else ["--dynamic", "--defined-only"]
    listing = subprocess.check_output([needs.program("nm"), *flags, path], text=True, timeout=60)
    # Mach-O puts an underscore before every name.
    return {line.split()[-1].removeprefix("_") for line in listing.splitlines()}


def test_a_layer_includes_only_what_is_beneath_it():
    for name, text in C_FILES.items():
        layer = layer_of(name)
        for header in includes(text):
            if header in C_FILES:
                assert header.startswith((layer, *BENEATH[layer])), f"{name}: {header}"
            else:
                assert f'"{header}"' not in text, f"{name} must name {header} from csrc"


@pytest.fixture(scope="module")
def calls():
    """For each C file, the files whose symbols the linker has to find for it."""
    headers = [f"-isystem{sysconfig.get_path('include')}", f"-isystem{np.get_include()}"]
    defined, wanted = {}, {}
    for name in C_FILES:
        if name.endswith(".c"):
            flags = ["-O0", *headers] if name.startswith("bindings/") else []
            command = [needs.program("nm"), "-gP", c_programs.compile_file(CSRC / name, flags)]
            listing = subprocess.check_output(command, text=True, timeout=60)
            symbols = [line.split()[:2] for line in listing.splitlines()]
            wanted[name] = [symbol for symbol, kind in symbols if kind == "U"]
            defined |= {symbol: name for symbol, kind in symbols if kind != "U"}
    return {name: {defined[s] for s in wanted[name] if s in defined} for name in wanted}


@pytest.mark.thorough
def test_a_layer_calls_only_what_is_beneath_it(calls):
    assert "engine/progress/threads.c" in calls["api/request.c"]
    for caller, callees in calls.items():
        layer = layer_of(caller)
        # A header stands for the folder that implements it.
        allowed = (layer, *(str(Path(each + "x").parent) for each in BENEATH[layer]))
        assert not [callee for callee in callees if not callee.startswith(allowed)], caller


@pytest.mark.thorough
def test_few_files_call_each_other_in_a_circle(calls):
    reached = {name: set(callees) for name, callees in calls.items()}
    for through in calls:
        for callees in reached.values():
            if through in callees:
                callees |= reached[through]
    for name in calls:
        circle = {other for other in reached[name] if name in reached[other]}
        assert len(circle) <= MAX_FILES_IN_A_CIRCLE, sorted(circle)


def test_the_kernels_are_used_through_one_header():
    outsiders = {name for name in C_FILES if not name.startswith("kernels/")}
    for header in C_FILES.keys() - outsiders - {"kernels/kernels.h"}:
        assert not includers(header) & outsiders


def test_only_the_binding_knows_python():
    assert {name.split("/")[0] for name in includers("Python.h")} == {"bindings"}


def test_one_file_knows_numpy():
    assert [name.split("/")[0] for name in includers("numpy/")] == ["bindings"]


def test_the_build_needs_no_verbs_header():
    assert not includers("infiniband/")


def test_the_extension_exports_only_its_entry_point():
    assert exported_symbols("_native") == {"PyInit__native"}


def test_the_emulator_exports_only_verbs_and_its_controls():
    symbols = exported_symbols("libjaccl_emulator")
    assert "ibv_open_device" in symbols
    assert not {symbol for symbol in symbols if not symbol.startswith(("ibv_", "jaccl_fabric_"))}


def test_the_library_for_mlx_exports_only_mpi_and_its_controls():
    symbols = exported_symbols("libjaccl_mlx")
    assert "MPI_Allreduce" in symbols
    assert not {each for each in symbols if not each.startswith(("MPI_", "ompi_", "jaccl_mlx_"))}


@pytest.mark.parametrize("folder", ["csrc", "src", "tests", "benchmarks"])
def test_files_stay_short(folder):
    paths = [path for path in (ROOT / folder).rglob("*") if path.suffix in (".c", ".h", ".py")]
    assert paths
    assert not [path for path in paths if path.read_text().count("\n") > MAX_LINES]


SOURCE = ROOT / "src"
PATHS = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in [*SOURCE.glob("jaccl/**/*.py"), SOURCE / "jaccl/_native.pyi"]
}
# From the bottom up. The public packages and the commands are above all of these.
LAYERS = [
    *("_version", "_errors", "_clock", "_driver", "_native", "_arrays", "_config"),
    *("_bootstrap", "_fabric", "_transports", "_discovery", "_watching", "_api"),
]


def import_statements(module):
    """Those inside functions count too."""
    tree = ast.parse(PATHS[module].read_text())
    return [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]


def imported_modules(module):
    found = set()
    for statement in import_statements(module):
        if isinstance(statement, ast.Import):
            found.update(alias.name for alias in statement.names)
            continue
        origin = statement.module
        if statement.level:
            package = PATHS[module].parents[statement.level - 1].relative_to(SOURCE).parts
            origin = ".".join(filter(None, [*package, origin]))
        for alias in statement.names:
            submodule = f"{origin}.{alias.name}"
            found.add(submodule if submodule in PATHS else origin)
    return found & PATHS.keys()


IMPORTS = {module: imported_modules(module) for module in PATHS}


def height(module):
    layer = module.removeprefix("jaccl.").partition(".")[0]
    is_command = module.endswith(".__main__")
    return LAYERS.index(layer) if layer in LAYERS and not is_command else len(LAYERS)


def test_no_modules_import_each_other_in_a_circle():
    order = list(graphlib.TopologicalSorter(IMPORTS).static_order())
    assert order.index("jaccl._transports.emulated") < order.index("jaccl._api.connect")


def test_a_python_layer_imports_only_what_is_beneath_it():
    pairs = [(user, used) for user in IMPORTS for used in IMPORTS[user]]
    assert not [(user, used) for user, used in pairs if height(used) > height(user)]


def test_no_import_is_renamed_to_look_private():
    assert not [
        (module, alias.asname)
        for module in PATHS
        for statement in import_statements(module)
        for alias in statement.names
        if alias.asname == f"_{alias.name}"
    ]


def test_a_program_loads_neither_the_emulator_nor_the_commands():
    program = "import sys, jaccl; jaccl.all_sum(1); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60).split()
    assert "jaccl._api.connect" in loaded
    unwanted = ("jaccl._fabric", "jaccl.testing", "jaccl._cli")
    assert not [module for module in loaded if module.startswith(unwanted)]
