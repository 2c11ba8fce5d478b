"""The rules by which the source is laid out, as docs/architecture.md states them."""

import graphlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


def test_a_phase_includes_no_other_phase():
    for path in (ROOT / "src" / "passes").glob("*/**/*.*"):
        folder = path.relative_to(ROOT / "src" / "passes").parts[0]
        included = set(re.findall(r'#include "passes/(\w+)', path.read_text()))
        assert included <= ({"shared"} if folder == "shared" else {folder, "shared", "cost"}), path


def test_the_top_of_the_package_stays_small():
    assert 0 < len(list((ROOT / "python" / "tegula").glob("*.py"))) <= 16


def test_no_test_imports_another():
    for path in (ROOT / "tests").rglob("*.py"):
        assert set(re.findall(r"(?:from|import) (?:\w+\.)*(test_\w+)", path.read_text())) <= {path.stem}, path


@pytest.mark.parametrize("table", ["ir/traits.cpp", "analysis/effects.cpp"])
def test_a_statement_that_a_table_lacks_does_not_compile(table, tmp_path):
    shutil.copytree(ROOT / "src" / "ir", tmp_path / "ir")
    header = tmp_path / "ir" / "stmt.h"
    novel = "struct Novel { int count; TEGULA_FIELDS(Novel, count) };\nstruct Block {"
    header.write_text(
        header.read_text().replace("struct Block {", novel).replace("struct Let,", "struct Let, struct Novel,")
    )
    folders = [tmp_path, ROOT / "src", *(f"{folder}/cmeel.prefix/include" for folder in sys.path)]
    command = ["c++", "-std=c++20", "-fsyntax-only", *(f"-I{folder}" for folder in folders), ROOT / "src" / table]
    errors = subprocess.run(command, capture_output=True, text=True).stderr
    assert re.search(r"no matching (member )?function for call to .*of", errors) and "Novel" in errors


def test_only_its_own_folder_names_cudas_device_class():
    naming = [path for path in (ROOT / "src").rglob("*.*") if re.search(r"\bCard\b", path.read_text())]
    assert naming and {path.parent.name for path in naming} == {"cuda"}


@pytest.mark.parametrize("folder", ["bindings", "runtime/cuda", "runtime/hip", "runtime/streams", "runtime/vulkan"])
def test_no_files_include_each_other_in_a_circle(folder):
    uses = {}
    for path in (ROOT / "src" / folder).iterdir():
        included = set(re.findall(rf'#include "{folder}/(\w+)', path.read_text()))
        uses.setdefault(path.stem, set()).update(included - {path.stem})
    assert len(list(graphlib.TopologicalSorter(uses).static_order())) == len(uses)
