"""A random kernel as a tree of source lines. Any statement can be cut out, and what is left is still legal."""

import dataclasses
import math
import mmap
import re
import tempfile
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
    closing: tuple = ("", "")  # What follows the block, and the reference for that.
    returns: bool = False  # The block may leave the kernel here. The reference clears `alive` instead.


@dataclasses.dataclass
class Tensor:
    name: str
    shape: tuple
    dtype: str
    dynamic_axes: tuple = ()
    strides: tuple = ()  # Empty if it is dense.
    skew: int = 0  # Elements from an aligned address to its first.
    is_huge: bool = False  # Its first stride is dynamic, and a call may make that reach past 2^31 elements.

    def spell(self, sizes, kind):
        dtype = ', "int64"' * (self.is_huge and kind == "stride" and self.shape[0] < 4)
        spelled = [
            f'T.dynamic("{self.name}_{kind}{axis}"{dtype})' if axis in self.dynamic_axes else str(size)
            for axis, size in enumerate(sizes)
        ]
        return f"({', '.join(spelled)},)"

    def annotation(self):
        shape = self.spell(self.shape, "extent")
        if self.strides:
            return f'{self.name}: T.StridedTensor({shape}, {self.spell(self.strides, "stride")}, "{self.dtype}")'
        return f'{self.name}: T.Tensor({shape}, "{self.dtype}")'

    def spread(self, array):
        """A copy whose rows lie far apart, in memory that is otherwise never touched."""
        pitch = (2**31 // (self.shape[0] // 2) // 256 + 1) * 256 * array.itemsize
        with tempfile.TemporaryFile() as file:  # The system would refuse so much memory, but not a file of holes.
            file.truncate(pitch * self.shape[0])
            memory = mmap.mmap(file.fileno(), 0)
        memory.madvise(mmap.MADV_RANDOM)
        copy = np.ndarray(self.shape, array.dtype, memory, strides=(pitch, *array.strides[1:]))
        copy[...] = array
        return copy

    def allocate(self, may_be_huge=False):
        """The array, and the memory around it. Both hold integers from -3 to 3, the same each time."""
        strides = self.strides or [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        span = 1 + sum((extent - 1) * stride for extent, stride in zip(self.shape, strides, strict=True))
        choices = np.random.default_rng(list(self.name.encode())).integers(7, size=self.skew + span + 8, dtype="uint8")
        memory = np.arange(-3.0, 4.0).astype(self.dtype)[choices]
        byte_strides = [stride * memory.itemsize for stride in strides]
        array = np.ndarray(self.shape, memory.dtype, memory, self.skew * memory.itemsize, byte_strides)
        if self.is_huge:
            return 2 * [self.spread(array) if may_be_huge else array]
        return array, memory


@dataclasses.dataclass
class Declaration:
    name: str
    text: str
    first_value: str = ""  # Left out while a statement that `defines` the name remains.


def walk(nodes):
    for node in nodes:
        yield node
        yield from walk(node.body or [])


def may_return(nodes):
    return any(node.returns for node in walk(nodes))


def while_alive(text):
    return f"if alive == 1:\n{textwrap.indent(text or 'pass', '    ')}"


def render(nodes, for_reference):
    parts = []
    for index, node in enumerate(nodes):
        if for_reference and node.text != "else:" and may_return(nodes[:index]):
            return "\n".join([*parts, while_alive(render(nodes[index:], True))])
        parts.append((for_reference and node.reference) or node.text)
        if node.body is not None:
            body = render(node.body, for_reference) or "pass"
            parts.append(
                textwrap.indent(while_alive(body) if for_reference and may_return(node.body) else body, "    ")
            )
        parts += filter(None, [node.closing[for_reference]])
    return "\n".join(parts)


def smaller_bodies(nodes):
    """Each way to cut out one statement, or one block's header. The larger cuts come first."""
    for index, node in reversed(list(enumerate(nodes))):
        yield nodes[:index] + nodes[index + 1 :]
        if node.body is not None and not any(node.closing):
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
    features: tuple = ()

    def kernel_body(self, for_reference=False):
        body = render(self.body, for_reference)
        declared = [entry for entry in self.declarations if entry.name in names_in(body)]
        defined = {node.defines for node in walk(self.body)}
        first_values = [entry.first_value for entry in declared if entry.first_value and entry.name not in defined]
        if for_reference and may_return(self.body):
            first_values.append('alive = T.alloc_var("int32", init=1)')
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
