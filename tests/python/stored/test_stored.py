"""What users stored with the first release, commit 9e336f4, opens in this one. That commit wrote the files here."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tegula
from stored import programs
from support.devices import needs_vulkan
from tegula import _core
from tegula.autotuner import set_autotune_inputs
from tegula.tuning import _timing

HERE = Path(__file__).parent


@pytest.mark.parametrize("make", programs.ALL, ids=lambda make: make.__name__)
def test_a_program_keeps_the_key_under_which_its_results_were_stored(make):
    key = hashlib.sha256(_core.program_key(make().program, _core.Options())).hexdigest()
    assert key == json.loads((HERE / "keys.json").read_text())[make.__name__]


def test_a_tuning_file_is_found_and_nothing_is_timed(cache_folder, monkeypatch):
    shutil.copytree(HERE / "tuning", cache_folder / "tuning")
    monkeypatch.setattr(_core, "device_name", lambda *_: programs.DEVICE)
    monkeypatch.setattr(_timing.Plan, "measure", None)
    function = tegula.jit(programs.rows_of_products, out_idx=-1, target="cpu")
    with set_autotune_inputs(np.ones((32, 64), "float16"), 2.0):
        kernel = tegula.autotune(configs=programs.CONFIGS, skip_check=True, warmup=0, rep=2)(function)()
    assert (kernel.config, kernel.latency) == ({"block_rows": 32}, 0.002884)


@needs_vulkan
def test_an_export_for_vulkan_gives_the_right_values(rng):
    try:
        kernel = tegula.load(HERE / "vulkan.tegula")
    except tegula.UnsupportedError as error:
        assert "subgroups" in str(error)
        pytest.skip("the file is for subgroups of 8, as lavapipe has")
    memory = rng.integers(-3, 4, 32 * 64 + 1).astype("float16")
    for a in (memory[:-1].reshape(32, 64), memory[1:].reshape(32, 64)):  # The second takes the general variant.
        blocks = a.astype("float32").reshape(2, 16, 64)
        np.testing.assert_array_equal(kernel(a, 0.5), (blocks @ blocks.transpose(0, 2, 1)).max(axis=2).ravel() / 2)
