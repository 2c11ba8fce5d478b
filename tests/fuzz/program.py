"""A random kernel as a tree of source lines. Any statement can be cut out, and what is left is still legal."""

import dataclasses
import math
import re
import textwrap

import ml_dtypes  # noqa: F401  NumPy learns the names of its types.
import numpy as np

COUNT = 3  # The value of each kernel's last parameter, `count`.


@dataclasses.dataclass(eq=False)
class Node:
    """A statement. With a `body`, `text` ends in the header of a block."""

    text: str
    body: list | None = None
    unwrapped: str = ""  # What stands in for the header when the block is opened up.
    defines: str = ""  # A tile that this statement overwrites before anything reads it.
    reference: str = ""  # The same without naming threads, which would put `cpu` through the passes under test.


@dataclasses.dataclass
class Tensor:
    name: str
    shape: tuple
    dtype: str
    dynamic_axes: tuple = ()
    strides: tuple = ()  # Empty if it is dense.
    skew: int = 0  # Elements from an aligned address to its first.

    def spell(self, sizes, kind):
        spelled = [
            f'T.dynamic("{self.name}_{kind}{axis}")' if axis in self.dynamic_axes else str(size)
            for axis, size in enumerate(sizes)
        ]
        return f"({', '.join(spelled)},)"

    def annotation(self):
        shape = self.spell(self.shape, "extent")
        if self.strides:
            return f'{self.name}: T.StridedTensor({shape}, {self.spell(self.strides, "stride")}, "{self.dtype}")'
        return f'{self.name}: T.Tensor({shape}, "{self.dtype}")'

    def allocate(self):
        """The array, and the memory around it. Both hold integers from -3 to 3, the same each time."""
        strides = self.strides or [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        span = 1 + sum((extent - 1) * stride for extent, stride in zip(self.shape, strides, strict=True))
        choices = np.random.default_rng(list(self.name.encode())).integers(7, size=self.skew + span + 8, dtype="uint8")
        memory = np.arange(-3.0, 4.0).astype(self.dtype)[choices]
        byte_strides = [stride * memory.itemsize for stride in strides]
        return np.ndarray(self.shape, memory.dtype, memory, self.skew * memory.itemsize, byte_strides), memory


@dataclasses.dataclass
class Declaration:
    name: str
    text: str
    first_value: str = ""  # Left out while a statement that `defines` the name remains.


def walk(nodes):
    for node in nodes:
        yield node
        yield from walk(node.body or [])


def render(nodes, for_reference):
    parts = []
    for node in nodes:
        parts.append((for_reference and node.reference) or node.text)
        if node.body is not None:
            parts.append(textwrap.indent(render(node.body, for_reference) or "pass", "    "))
    return "\n".join(parts)


def smaller_bodies(nodes):
    """Each way to cut out one statement, or one block's header. The larger cuts come first."""
    for index, node in reversed(list(enumerate(nodes))):
        yield nodes[:index] + nodes[index + 1 :]
        if node.body is not None:
            yield nodes[:index] + [Node(node.unwrapped)] * bool(node.unwrapped) + node.body + nodes[index + 1 :]
    for index, node in enumerate(nodes):
        for body in smaller_bodies(node.body or []):
            yield [*nodes[:index], dataclasses.replace(node, body=body), *nodes[index + 1 :]]


def names_in(text):
    return set(re.findall(r"\w+", text))


@dataclasses.dataclass
class Program:
    grid: tuple  # Of numbers, or of expressions.
    threads: int
    tensors: list
    declarations: list
    body: list
    pass_configs: dict
    runs_long: bool

    def kernel_body(self, for_reference=False):
        body = render(self.body, for_reference)
        declared = [entry for entry in self.declarations if entry.name in names_in(body)]
        defined = {node.defines for node in walk(self.body)}
        first_values = [entry.first_value for entry in declared if entry.first_value and entry.name not in defined]
        return "\n".join([*(entry.text for entry in declared), *first_values, body or "pass"])

    def parameters(self):
        used = names_in(self.kernel_body())
        return [tensor for tensor in self.tensors if tensor.name in used]

    def source(self, for_reference=False):
        """A module that defines the kernel as `main`."""
        return "\n".join(
            [
                "import tegula.language as T\n\n\n@T.prim_func\ndef main(",
                *(f"    {tensor.annotation()}," for tensor in self.parameters()),
                "    count: T.int32,\n):",
                f"    with T.Kernel({self.grid[0]}, {self.grid[1]}, threads={self.threads}) as (x, y):",
                textwrap.indent(self.kernel_body(for_reference), " " * 8),
                "",
            ]
        )

    def smaller(self):
        return [dataclasses.replace(self, body=body) for body in smaller_bodies(self.body)]
