"""Runs a Metal kernel on PyTorch's MPS tensors: in place, and in the order of PyTorch's own work."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from tegula import _core
from tegula.interop._outputs import numpy_dtype, torch_dtype

_STORAGE_SPACING = 1 << 40


def _stand_ins(torch: Any, arguments: list[Any]) -> tuple[object, ...]:
    """For each tensor, an array of its type, shape, strides and offset that has no memory, for the usual checks."""
    storages: dict[int, int] = {}

    def stand_in(tensor: Any) -> object:
        if tensor.is_neg():
            raise _core.Error("an MPS tensor's negation is pending\n  hint: call resolve_neg() on it")
        size = tensor.element_size()
        number = storages.setdefault(tensor.untyped_storage().data_ptr(), len(storages) + 1)
        interface = {
            "version": 3,
            "typestr": f"|V{size}",
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * size for stride in tensor.stride()),
            "data": (number * _STORAGE_SPACING + tensor.storage_offset() * size, False),
        }
        name = str(tensor.dtype).removeprefix("torch.")
        return np.asarray(SimpleNamespace(__array_interface__=interface)).view(numpy_dtype(name))

    return tuple(stand_in(argument) if _is_on_mps(torch, argument) else argument for argument in arguments)


def _is_on_mps(torch: Any, argument: object) -> bool:
    return torch is not None and isinstance(argument, torch.Tensor) and argument.device.type == "mps"


class Launcher:
    """Calls a kernel through `torch.mps.compile_shader` if its tensors are on MPS, and as usual if they are not.

    PyTorch chooses the language version. If it cannot compile a kernel for `metal4`, `for_metal` makes its stand-in.
    """

    def __init__(self, kernel: _core.Kernel, for_metal: Callable[[], _core.Kernel] | None = None) -> None:
        self._kernel = self._on_mps = kernel
        self._for_metal = for_metal
        self._libraries: dict[str, Any] = {}

    def __call__(self, *given: object, **keywords: object) -> Any:
        torch: Any = sys.modules.get("torch")
        if keywords or not any(_is_on_mps(torch, argument) for argument in given):
            return self._kernel.call(*given, **keywords)
        if any(hasattr(argument, "__dlpack__") and not _is_on_mps(torch, argument) for argument in given):
            raise _core.Error(f"{self._kernel.lowered.name}(): if one tensor is on mps, all must be")
        if not hasattr(torch.mps, "compile_shader"):
            raise _core.UnsupportedError(
                f"PyTorch {torch.__version__} has no torch.mps.compile_shader\n"
                "  hint: upgrade it, or move the tensors to the host"
            )

        from tegula.interop import _torch  # It imports PyTorch.

        name = self._kernel.lowered.name
        _torch.check_unwatched(name, given)
        arguments: list[Any] = list(given)
        outputs = self._allocate_outputs(torch, arguments)
        for index in sorted(outputs):
            arguments.insert(index, outputs[index])
        source, words, workspaces, launches, failures = self._on_mps.plan(_stand_ins(torch, arguments))
        if source not in self._libraries and not self._compile(torch, source):
            return self(*given)
        self._check_words(torch, source, arguments)

        # PyTorch passes an int as 8 bytes, and the kernel reads a scalar of any type from the first of them.
        values: list[Any] = [
            arguments[slot] if slot < len(arguments) and _is_on_mps(torch, arguments[slot]) else word
            for slot, word in enumerate(words)
        ]
        values += [torch.empty(size + 16, dtype=torch.uint8, device="mps") for size in workspaces]
        if failures:
            values[-1] = torch.zeros(1, dtype=torch.int32, device="mps")
        for entry, blocks, threads in launches:
            if blocks > 0:
                getattr(self._libraries[source], entry)(*values, threads=blocks * threads, group_size=threads)
        if failures and (failure := values[-1].item()):
            raise _core.Error(failures[failure - 1].decode(errors="replace"))
        results = list(outputs.values())
        pairs = zip(arguments, self._kernel.parameters, strict=True)
        written = [one for one, (_, _, is_written, *_) in pairs if is_written and _is_on_mps(torch, one)]
        _torch.increment_versions(written)
        if torch.is_grad_enabled() and any(getattr(one, "requires_grad", False) for one in given):
            _torch.block_gradients(name, given, written, None)
        return results[0] if len(results) == 1 else results or None

    def _compile(self, torch: Any, source: str) -> bool:
        """False if it failed, and the kernel for `metal` has taken over."""
        try:
            self._libraries[source] = torch.mps.compile_shader(source)
        except (SyntaxError, RuntimeError) as error:
            name, version = self._kernel.lowered.name, torch.__version__
            if self._for_metal is None or self._on_mps.lowered.target != "metal4":
                raise _core.Error(f"PyTorch {version} could not compile `{name}`:\n{error}") from None
            self._on_mps = self._for_metal()
            message = f"PyTorch {version} cannot compile Metal 4, so {name}() uses `metal` for MPS tensors"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
            return False
        return True

    def _allocate_outputs(self, torch: Any, inputs: list[Any]) -> dict[int, object]:
        """Checks the inputs, and gives a tensor for each index of `out_idx`, in its order."""
        models = self._kernel.outputs_for(_stand_ins(torch, inputs))
        indices = self._kernel.outputs
        return {
            index: torch.empty_strided(
                model.shape,
                [stride // model.itemsize for stride in model.strides],
                dtype=torch_dtype(torch, model.dtype.name),
                device="mps",
            )
            for index, model in zip(indices, [models] if len(indices) == 1 else models or [], strict=True)
        }

    def _check_words(self, torch: Any, source: str, arguments: list[Any]) -> None:
        """An atomic on a narrow element works on the aligned 4 bytes around it."""
        tensors = (argument for argument in arguments if _is_on_mps(torch, argument))
        if "compare_exchange" in source and any(one.storage_offset() * one.element_size() % 4 for one in tensors):
            raise _core.UnsupportedError(
                f"{self._kernel.lowered.name}() has atomics, so its MPS tensors must start at a multiple of 4 bytes"
                "\n  hint: pass a clone() of the view"
            )
