"""A program as text: the generated source, and for CUDA what NVIDIA's tools make of it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from tegula import _core
from tegula._core import Error, Report, UnsupportedError
from tegula._immutable import Immutable
from tegula._target import Target
from tegula.jit._request import Request

_Path = str | os.PathLike[str]
_HOST_SOURCE = "// There is no host code: Tegula's runtime checks the arguments and launches the kernel.\n"


def _write(path: _Path, text: str) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")


class LoweredKernel(Immutable):
    """A program as source text, made by `lower`."""

    _origin: Request | None = None  # What it was made from, for tools that look inside.
    compile_flags: Sequence[str] = ()

    def __init__(self, lowered: _core.Lowered) -> None:
        self._lowered = lowered

    @property
    def kernel_source(self) -> str:
        """The generated CUDA C++, MSL or C++, or SPIR-V as text."""
        return self._lowered.source

    @property
    def binary(self) -> bytes:
        """The SPIR-V module, of which `kernel_source` is the listing. Empty for other targets."""
        return self._lowered.binary

    @property
    def report(self) -> Report:
        """What the compiler chose, and why."""
        return self._lowered.report

    @property
    def target(self) -> Target:
        """The target in full, such as "cpu" or "cuda:sm_90a"."""
        return Target(self._lowered.target)

    def get_kernel_source(self, kernel_only: bool = True) -> str:
        """The generated source. There is no host code, so `kernel_only` has no effect."""
        return self.kernel_source

    @property
    def host_source(self) -> str:
        """A comment that says that there is no host code."""
        return _HOST_SOURCE

    def get_host_source(self) -> str:
        """`host_source`."""
        return self.host_source

    def show_source(self, which: str = "kernel") -> None:
        """Prints the source of the "kernel", the "host" or "both"."""
        texts = {"kernel": self.kernel_source, "host": _HOST_SOURCE, "both": f"{self.kernel_source}\n{_HOST_SOURCE}"}
        if which not in texts:
            raise Error(f"show_source takes 'kernel', 'host' or 'both', but got {which!r}")
        print(texts[which])

    def export_sources(self, kernel_path: _Path | None = None, host_path: _Path | None = None) -> None:
        """Writes the sources to these files, making their folders if need be."""
        if kernel_path is None and host_path is None:
            raise Error("export_sources needs a kernel_path")
        for path, text in ((kernel_path, self.kernel_source), (host_path, _HOST_SOURCE)):
            if path is not None:
                _write(path, text)

    def print_source_code(self, which: str = "kernel", file: _Path | None = None) -> None:
        """`show_source`, or with a file `export_sources`."""
        return self.show_source(which) if file is None else self.export_sources(file)

    def _for_nvrtc(self, wanted: str) -> tuple[_core.Lowered, Sequence[str]]:
        if self.target.kind.name != "cuda" or self._origin is None:
            kind = "a loaded kernel" if self.target.kind.name == "cuda" else f"the target `{self.target}`"
            raise UnsupportedError(f"{kind} has no {wanted}\n  hint: use tegula.lower(program, 'cuda')")
        return self._lowered, self.compile_flags

    def _get_ptx(self, verbose: bool | None = None) -> str:
        return _core.ptx(*self._for_nvrtc("PTX"))

    def _get_sass(self, verbose: bool | None = None) -> str:
        import shutil  # These are slow to import, and seldom needed.
        import subprocess
        import tempfile

        cubin, _ = _core.assemble(*self._for_nvrtc("SASS"), None)
        tool = shutil.which("nvdisasm")
        if tool is None:
            raise UnsupportedError("SASS needs nvdisasm on the PATH\n  hint: it is in the CUDA toolkit's bin folder")
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "kernel.cubin")).write_bytes(cubin)
            done = subprocess.run([tool, "--print-code", path], capture_output=True, text=True, check=False)
        if done.returncode:
            raise Error(f"nvdisasm could not read the kernel: {done.stderr}")
        return done.stdout

    def show_ptx(self) -> None:
        """Prints the PTX that NVRTC makes of CUDA source. It needs no GPU."""
        print(self._get_ptx())

    def export_ptx(self, path: _Path) -> None:
        """Writes what `show_ptx` prints."""
        _write(path, self._get_ptx())

    def show_sass(self) -> None:
        """Prints the GPU's own instructions. It needs nvdisasm, but no GPU."""
        print(self._get_sass())

    def export_sass(self, path: _Path) -> None:
        """Writes what `show_sass` prints."""
        _write(path, self._get_sass())

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._lowered.name} for {self.target}>"
