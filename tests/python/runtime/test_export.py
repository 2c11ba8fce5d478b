"""Exported kernels. The file is read and written here too, from its description in docs/export.md and schema.cpp."""

import copy
import json
import os
import platform
import random
import re
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

import tegula
import tegula.language as T
from support.devices import needs_vulkan
from support.programs import biased_gemm


def encode(value):
    if isinstance(value, int):
        return b"i%de" % value
    if isinstance(value, list):
        return b"l" + b"".join(map(encode, value)) + b"e"
    if isinstance(value, dict):
        return b"d" + b"".join(encode(key) + encode(value[key]) for key in sorted(value)) + b"e"
    data = value if isinstance(value, bytes) else value.encode("latin-1")
    return b"%d:%s" % (len(data), data)


def decode(data, at):
    """The value that starts at `at`, and its end."""
    kind = data[at : at + 1]
    if kind == b"i":
        end = data.index(b"e", at)
        return int(data[at + 1 : end]), end + 1
    if kind.isdigit():
        start = data.index(b":", at) + 1
        end = start + int(data[at : start - 1])
        return data[start:end].decode("latin-1"), end
    items, at = [], at + 1
    while data[at : at + 1] != b"e":
        item, at = decode(data, at)
        items.append(item)
    return items if kind == b"l" else dict(zip(items[::2], items[1::2], strict=True)), at + 1


def sealed(contents, version=1):
    return b"tegula-kernel %d %d %d\n" % (version, len(contents), zlib.crc32(contents)) + contents


def tree_of(kernel, path):
    kernel.save(path)
    data = path.read_bytes()
    return decode(data, data.index(b"\n") + 1)[0]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a kernel's fïle"


@pytest.fixture
def load(path):
    """Loads a tree, or a whole file's bytes."""

    def load(contents):
        path.write_bytes(contents if isinstance(contents, bytes) else sealed(encode(contents)))
        return tegula.load(path)

    return load


N = T.dynamic("N")


@T.prim_func
def spread(X: T.Tensor((N,), "float32"), Up: T.Tensor((N,), "float32"), by: T.int32, Down: T.Tensor((N,), "float16")):
    scratch = T.alloc_global((N,), "float32")
    with T.Kernel(T.ceildiv(N, 128), threads=32) as block:
        T.device_assert(by != 0, "no distance")
        for i in T.Parallel(128):
            scratch[block * 128 + i] = X[block * 128 + i] - by
            Up[block * 128 + i] = X[block * 128 + i] + by
    with T.Kernel(T.ceildiv(N, 64), threads=64) as block:
        T.copy(scratch[block * 64 : block * 64 + 64], Down[block * 64 : block * 64 + 64])


@T.prim_func
def reverse(X: T.Tensor((64,), "float32"), Y: T.Tensor((64,), "float32")):
    with T.Kernel(1, threads=64):
        thread = T.get_thread_binding()
        tile = T.alloc_shared((64,), "float32")
        tile[thread] = T.shfl_xor(X[thread], 31)
        Y[thread] = tile[thread ^ 32]


PLACES = [
    "cpu",
    pytest.param("vulkan", marks=needs_vulkan),
    pytest.param("cuda", marks=pytest.mark.skipif(not tegula._core.gpu_present(), reason="there is no CUDA GPU")),
]


@pytest.mark.parametrize("target", PLACES)
def test_a_loaded_kernel_does_what_a_fresh_one_does_with_no_compiler(target, path, monkeypatch):
    fresh = tegula.compile(spread, out_idx=[-1, 1], target=target)
    fresh.save(path)
    monkeypatch.setenv("CXX", "/no/compiler")
    loaded = tegula.load(str(path))
    for describe in (repr, lambda kernel: (kernel.kernel_source, kernel.binary, kernel.out_idx, str(kernel.report))):
        assert describe(loaded) == describe(fresh)

    x = np.arange(512, dtype="float32")
    for given in (x, x[1:302], x[:0]):  # The last two need the general variant.
        down, up = loaded(given, 3)
        assert (down.dtype, list(down), list(up)) == ("float16", list(given - 3), list(given + 3))
    for arguments in [(x,), (x, 2**31), (x[::2], 1), (x.view("int32"), 1), (x.reshape(2, -1), 1), ("x", 1)]:
        with pytest.raises(tegula.Error) as expected:
            fresh(*arguments)
        with pytest.raises(tegula.Error) as got:
            loaded(*arguments)
        assert str(got.value) == str(expected.value)
    if target != "cuda":  # There a failed assertion ends the context.
        with pytest.raises(tegula.Error, match="no distance"):
            loaded(x, 0)
    assert loaded.time(x, 1) > 0

    first = path.read_bytes()
    loaded.save(path)
    assert (path.read_bytes(), os.listdir(path.parent)) == (first, [path.name])


@pytest.mark.parametrize("target", PLACES)
def test_a_loaded_gemm_uses_the_matrix_units(target, path, rng):
    tegula.compile(biased_gemm(128, 192, 96), out_idx=-1, target=target).save(path)
    a, b = (rng.integers(-4, 5, shape).astype("float16") for shape in [(128, 96), (96, 192)])
    fresh, loaded = tegula.compile(biased_gemm(128, 192, 96), out_idx=-1, target=target), tegula.load(path)
    bias = rng.integers(-4, 5, 192).astype("float32")
    shifted = np.concatenate([[0], a.ravel()], dtype="float16", casting="unsafe")[1:].reshape(a.shape)
    for given in (a, shifted):
        np.testing.assert_array_equal(loaded(given, b, bias), fresh(a, b, bias))
    assert [entry.choice for entry in loaded.report.gemms] == [entry.choice for entry in fresh.report.gemms] != []


def test_a_cpu_kernel_that_names_its_threads(path, monkeypatch):
    assert tree_of(tegula.compile(reverse, out_idx=1, target="cpu"), path)["editions"][0]["engine"] == "fibers"
    monkeypatch.setenv("CXX", "/no/compiler")
    assert list(tegula.load(path)(np.arange(64, dtype="float32"))) == list(range(64))[::-1]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it names x86's instruction sets")
def test_cpu_code_needs_the_instruction_sets_that_its_flags_allow(path):
    def needs(flags):
        return tree_of(tegula.compile(spread, target="cpu", compile_flags=flags), path)["editions"][0]["needs"]

    assert needs("-march=x86-64") == [f"{platform.system()}-x86_64"]
    tegula.load(path)
    assert {"AVX2", "FMA", "AVX512ER", "XOP"} <= set(needs("-march=x86-64-v3 -mavx512er -mxop"))
    # No processor has both.
    with pytest.raises(tegula.UnsupportedError, match=r"(?s)cannot run here: it needs .*(AVX512ER|XOP).*x86-64-v3"):
        tegula.load(path)


@needs_vulkan
def test_vulkan_code_needs_its_subgroups_matrices_and_memory(path, load):
    kernel = tegula.compile(biased_gemm(64, 64, 32), target="vulkan")
    tree = tree_of(kernel, path)
    (edition,) = tree["editions"]
    assert edition["needs"][0].startswith("subgroups-of-")
    assert any("-matrix-" in need for need in edition["needs"]) == ("cooperative" in kernel.report.gemms[0].choice)
    edition["needs"] += ["khr-matrix-1x2x3-int8-int8-int32"]
    with pytest.raises(tegula.UnsupportedError, match=r"it needs khr-matrix-1x2x3-int8-int8-int32, which .* lacks"):
        load(tree)
    edition["general"]["plan"]["launches"][0]["shared_bytes"] = 2**30
    with pytest.raises(tegula.UnsupportedError, match="needs 64 threads and 1073741824 bytes of shared memory"):
        load(tree)


@needs_vulkan
@pytest.mark.parametrize("opcode", [16, 17, 43], ids=["OpExecutionMode", "OpCapability", "OpConstant"])
def test_a_vulkan_instruction_that_lacks_operands_is_refused(opcode, path, load):
    tree = tree_of(tegula.compile(reverse, target="vulkan"), path)
    tree["editions"][0]["aligned"]["plan"]["spirv"] += struct.pack("<HH", opcode, 1).decode("latin-1")
    with pytest.raises(tegula.Error, match="damaged: an instruction lacks an operand"):
        load(tree)


@T.prim_func
def total(X: T.Tensor((256,), "float32"), Sum: T.Tensor((1,), "float32")):
    with T.Kernel(4, threads=64) as block:
        T.atomic_add(Sum[0], X[block * 64 + T.get_thread_binding()])


WITHOUT_FLOAT_ATOMICS = """
import sys, numpy as np, pytest, tegula
from test_export import total

result = np.zeros(1, "float32")
tegula.compile(total, target="vulkan")(np.arange(256, dtype="float32"), result)
assert result[0] == 255 * 128
with pytest.raises(tegula.UnsupportedError, match="needs VK_EXT_shader_atomic_float, which .* lacks"):
    tegula.load(sys.argv[1])
"""


@needs_vulkan
@pytest.mark.skipif(sys.platform != "linux", reason="it finds the loader in /proc")
def test_a_vulkan_device_without_float_atomics_compiles_its_own_and_refuses_anothers(path, tmp_path):
    kernel = tegula.compile(total, target="vulkan")
    if "OpAtomicFAddEXT" not in kernel.kernel_source:
        pytest.skip("the device has no float atomics to hide")
    kernel.save(path)
    here = Path(__file__).parent
    loader = re.search(r"/.*/libvulkan\.so\.1.*", Path("/proc/self/maps").read_text())[0]
    subprocess.run(
        ["c++", "-shared", "-fPIC", "-o", tmp_path / "libvulkan.so.1", here / "mock_vulkan/loader.cpp"], check=True
    )
    places = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])])
    hiding = {"LD_LIBRARY_PATH": places, "REAL_LOADER": loader, "HIDDEN_EXTENSION": "VK_EXT_shader_atomic_float"}
    subprocess.run([sys.executable, "-c", WITHOUT_FLOAT_ATOMICS, path], env=os.environ | hiding, cwd=here, check=True)


def test_saving_keeps_a_files_mode_and_the_links_to_it(tmp_path):
    kernel, private = tegula.compile(reverse, target="cpu"), tmp_path / "private"
    private.write_bytes(b"old")
    private.chmod(0o600)
    for name, target in [("link", "private"), ("dangling", "fresh")]:
        (tmp_path / name).symlink_to(target)
        kernel.save(tmp_path / name)
        assert (tmp_path / name).is_symlink() and tegula.load(tmp_path / target).target == "cpu"
    assert private.stat().st_mode & 0o777 == 0o600


def test_paths_that_cannot_be_used_are_named(tmp_path, load, version_1):
    kernel = load(version_1["tasks"])
    for path, reason in [(tmp_path / "no/folder", "No such file"), (tmp_path, "directory"), ("a\0b", "null")]:
        for use in (kernel.save, tegula.load):
            with pytest.raises(tegula.Error, match=reason):
                use(path)
    with pytest.raises(tegula.Error, match="expected a file's path, but got 3"):
        tegula.load(3)
    with pytest.raises(tegula.Error, match=r"test_export\.py is not an exported kernel"):
        tegula.load(__file__)


@pytest.fixture(scope="module")
def version_1(tmp_path_factory):
    """The contents for each engine of the host. Only the machine code is made now, from text that never changes."""
    parts = json.loads(Path(__file__).with_name("export_version_1.json").read_text())
    library = tmp_path_factory.mktemp("version_1") / "code.so"

    def code(engine, mark, **more):
        command = ["c++", "-shared", "-fPIC", f"-DMARK={mark}", "-o", library, "-xc++", "-"]
        subprocess.run(command, input="\n".join(parts[engine]["c++"]), text=True, check=True)
        launch = parts[engine]["launch"] | {"blocks": parts["blocks"]}
        return {"plan": parts["plan"] | {"launches": [launch]} | more, "binary": library.read_bytes()}

    def contents(engine):
        foreign = {"plan": parts["plan"] | parts["fields that only a GPU's plan has"], "binary": "not code"}
        editions = [
            {"needs": ["Plan9-mips"], "aligned": foreign, "refusal": "there is no general code"},
            {
                "needs": [f"{platform.system()}-{platform.machine()}"],
                "aligned": code(engine, 0, assumptions=parts["assumptions"]),
                "general": code(engine, 100),
                "report": parts["report"],
            },
        ]
        return {"outputs": [1], "editions": [edition | {"engine": engine} for edition in editions]}

    return {engine: contents(engine) for engine in ("tasks", "fibers")}


@pytest.mark.parametrize("engine", ["tasks", "fibers"])
def test_a_file_of_version_1_opens_and_runs(engine, version_1, load, path):
    kernel = load(version_1[engine])
    memory = np.arange(40, dtype="float32")
    x = memory[-memory.ctypes.data % 16 // 4 :]
    for given, mark in [(x[:10], 0), (x[1:11], 100), (x[:2], 100), (x[:18], 100), (x[:9], 100)]:
        assert list(kernel(given, 2)) == list(given * 2 + mark)
    with pytest.raises(tegula.Error, match="no factor"):
        kernel(x, 0)
    assert "old.py:3  c: fma, 8 bytes (why)" in str(kernel.report)
    kernel.save(path)  # Every field comes back under its name.
    assert path.read_bytes() == sealed(encode(version_1[engine]))


@pytest.mark.parametrize("engine", ["tasks", "fibers"])
def test_messages_in_a_hosts_plan_have_no_effect(engine, version_1, load):
    tree = copy.deepcopy(version_1[engine])
    foreign, own = tree["editions"]
    own["general"]["plan"]["messages"] = foreign["aligned"]["plan"]["messages"]
    assert list(load(tree)(np.arange(3, dtype="float32"), 2)) == [100, 102, 104]


def test_what_a_file_may_hold_that_cannot_run(version_1, load):
    def changed(**fields):
        return {"outputs": [1], "editions": [version_1["tasks"]["editions"][1] | fields]}

    with pytest.raises(tegula.UnsupportedError, match="from a newer Tegula: this one does not know format 2"):
        load(sealed(b"anything", version=2))
    with pytest.raises(
        tegula.UnsupportedError, match="from a newer Tegula: this one does not know the field `clusters`"
    ):
        load(changed(clusters=2))
    with pytest.raises(tegula.UnsupportedError, match="from a newer Tegula: this one does not know the engine `rocm`"):
        load(changed(engine="rocm"))
    with pytest.raises(tegula.UnsupportedError, match="it needs AVX1024, which this machine"):
        load(changed(needs=["AVX1024"]))
    with pytest.raises(tegula.Error, match="damaged: its values nest too deeply"):
        load(sealed(b"l" * 100_000))
    with pytest.raises(tegula.UnsupportedError, match="not for this call"):
        load(changed(general={}, refusal="not for this call"))(np.zeros(3, "float32"), 1)


def test_a_truncated_or_damaged_file_is_always_refused(version_1, load):
    whole, chance = sealed(encode(version_1["tasks"])), random.Random(0)
    for at in [*range(60), *chance.sample(range(len(whole)), 150), len(whole) - 1]:
        flipped = whole[:at] + bytes([whole[at] ^ 1 << chance.randrange(8)]) + whole[at + 1 :]
        for data in (whole[:at], flipped, whole + whole[at:]):
            with pytest.raises(tegula.Error, match=r"is damaged|is not an exported kernel|is from a newer Tegula"):
                load(data)


def places_in(value):
    """Each container and key, but for machine code, which a file is trusted for."""
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        if key != "binary":
            yield value, key
            yield from places_in(value[key])


def test_random_contents_under_a_right_checksum_load_or_raise(version_1, load):
    chance, outcomes = random.Random(0), []
    odd = [0, 1, 2, 3, -1, -2, 2**31, 2**40, -(2**63), 2**64, "", "symbol", "add", "int4", "\xff", [], [0], {}, [{}]]
    for _ in range(1500):
        tree = copy.deepcopy(version_1["tasks"])
        if chance.random() < 0.7:
            places = list(places_in(tree))
            (holder, key), (other, other_key) = chance.sample(places, 2)
            holder[key] = chance.choice([*odd, *[copy.deepcopy(other[other_key])] * 5])
            if chance.random() < 0.2:
                del holder[key]
            contents = encode(tree)
        else:
            tree["editions"].pop()  # What is left has no code that could be loaded.
            contents = bytearray(encode(tree))
            at = chance.randrange(len(contents))
            contents[at : at + chance.randrange(3)] = bytes(chance.choices(b"ilde:-0199\0", k=chance.randrange(4)))
        try:
            kernel = load(sealed(bytes(contents)))
            # A plan that was changed would misdirect its code, so this stops short of running it.
            for size in (8, 3):
                kernel._kernel.plan((np.zeros(size, "float32"), np.zeros(size, "float32"), 1.0))
            outcomes.append("planned")
        except tegula.Error as error:
            outcomes.append("damaged" if "is damaged" in str(error) else "refused")
    assert min(map(outcomes.count, ("planned", "damaged", "refused"))) > 50
