"""docs/tutorial.md is run as it is written."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from tegula.__main__ import _main

PAGE = (Path(__file__).parents[3] / "docs" / "tutorial.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```$", PAGE, re.DOTALL | re.MULTILINE)


@pytest.mark.filterwarnings("error")
def test_its_programs_pass_their_checks_and_print_what_it_says(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    Path("tutorial.py").write_text("\n\n".join(blocks("python")), encoding="utf-8")
    names = runpy.run_path("tutorial.py")
    printed = capsys.readouterr().out
    for shown in blocks("text"):
        assert re.search(".*".join(map(re.escape, shown.split("..."))), printed, re.DOTALL), shown
    assert [trial.failure for trial in names["best"].trials] == [None] * len(names["configs"])

    commands = "".join(blocks("sh")).splitlines()
    for command, expected in zip(commands, ["wgmma", "simdgroup_multiply_accumulate"], strict=True):
        monkeypatch.setattr(sys, "argv", shlex.split(command, comments=True))
        assert _main() == 0
        assert expected in capsys.readouterr().out
