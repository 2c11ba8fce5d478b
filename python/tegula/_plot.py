"""Pictures of layouts."""

from __future__ import annotations

import importlib
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tegula import _core
from tegula._core import Error, LayoutTable, UnsupportedError
from tegula.jit.kernel import LoweredKernel, lower
from tegula.language import Fragment, Layout, PrimFunc
from tegula.language._dtype import DType
from tegula.language._errors import shown

_BANKS = 32
_BANK_BITS = 32
_VECTOR_COLUMNS = 16
_MOST_CELLS = 1 << 22
_MOST_LABELS = 2048  # In one panel. More are too small to read, and take matplotlib many seconds.
_LARGEST_INCHES = 24
_PLAIN_INCHES = 5  # The longer side of a panel that has no labels.


class _Panel(NamedTuple):
    """A grid of cells, in which a negative value is an empty one."""

    title: str
    meaning: str  # Of the values.
    values: Any
    labels: Any


def _run_of(threads: Sequence[int]) -> str:
    """The holders of one element, in few characters."""
    if len(threads) > 2 and threads[-1] - threads[0] == len(threads) - 1:
        return f"{threads[0]}-{threads[-1]}"
    return ",".join(map(str, threads[:2])) + ("…" if len(threads) > 2 else "")


def _holders(table: LayoutTable) -> _Panel:
    group = table.opaque_group or 1
    places: list[dict[int, int]] = [{} for _ in range(math.prod(table.shape))]
    for element, thread, slot in zip(table.elements, table.threads, table.slots, strict=True):
        places[element].setdefault(thread // group, slot)
    first = np.array([min(held, default=-1) for held in places])
    if table.opaque_group:
        labels = [f"w{_run_of(sorted(held))}" for held in places]
        return _Panel("warps; only the device knows the lanes", "warp", first, np.array(labels))
    labels = [f"t{_run_of(sorted(held))}\n{held[min(held)]}" if held else "" for held in places]
    copies = max(map(len, places))
    title = f"thread and slot; {len(set(table.threads))} threads" + (f", {copies} copies" if copies > 1 else "")
    return _Panel(title, "thread" if copies == 1 else "lowest thread", first, np.array(labels))


def _addresses(table: LayoutTable, bits: int) -> _Panel:
    offsets = np.array(table.offsets)
    if not bits:
        return _Panel("offsets", "offset", offsets, offsets.astype(str))
    banks = (table.first_byte * 8 + offsets * bits) // _BANK_BITS % _BANKS
    return _Panel("banks", "bank", banks, banks.astype(str))


def _contents(table: LayoutTable, extents: Sequence[int]) -> _Panel:
    """Which element lies at each place in memory."""
    elements = np.full(math.prod(extents), -1)
    elements[table.offsets] = np.arange(len(table.offsets))
    indices = [",".join(map(str, index)) for index in np.ndindex(*table.shape)]
    labels = np.array([*indices, ""])[elements]
    return _Panel("the element at each place", "element, in row-major order", elements, labels)


def _pair(value: Any, role: str) -> tuple[int, int]:
    pair = tuple(value) if isinstance(value, (tuple, list)) else ()
    if len(pair) != 2 or not all(isinstance(extent, int) and extent > 0 for extent in pair):
        raise Error(f"{role} must be (rows, columns), but got {shown(value)}")
    return pair[0], pair[1]


def _arranged(panel: _Panel, name: str, shape: Sequence[int], grid_shape: Any, corner: Any) -> _Panel:
    """Its cells as rows and columns: all axes but the last run down, and a long vector wraps."""
    cells, title = panel.values.size, f"{name} {list(shape)}: {panel.title}"
    grid = (cells // shape[-1], shape[-1]) if grid_shape is None else _pair(grid_shape, "grid_shape")
    if math.prod(grid) != cells:
        raise Error(f"grid_shape {grid} has {math.prod(grid)} cells, but {name} has {cells}")
    if grid_shape is None and grid[0] == 1 and cells > _VECTOR_COLUMNS:
        grid, title = (math.ceil(cells / _VECTOR_COLUMNS), _VECTOR_COLUMNS), f"{title}; {_VECTOR_COLUMNS} to a line"
    rows, columns = grid if corner is None else _pair(corner, "corner")
    values, labels = (
        np.append(given, np.full(math.prod(grid) - cells, empty)).reshape(grid)[:rows, :columns]
        for given, empty in [(panel.values, -1), (panel.labels, "")]
    )
    return _Panel(title, panel.meaning, values, labels)


def _inferred(kernel: LoweredKernel, wanted: str | Sequence[str] | None) -> list[LayoutTable]:
    if kernel._origin is None:
        raise Error(f"{kernel!r} does not hold its program\n  hint: pass tegula.lower(program, target)")
    tables = _core.inferred_layouts(kernel._origin.program, kernel._origin.options, kernel._lowered)
    if not tables:
        hint = "\n  hint: pass tegula.lower(program, target) for a GPU's target" if kernel.target == "cpu" else ""
        raise Error(f"{kernel!r} has no fragment or shared buffer with a layout{hint}")
    if wanted is None:
        return tables
    names = [wanted] if isinstance(wanted, str) else list(wanted)
    known = dict.fromkeys(table.name for table in tables)
    if not names or not all(name in known for name in names):
        raise Error(f"buffer must be among {', '.join(known)}, which have layouts in {kernel!r}, but got {wanted!r}")
    return [table for name in names for table in tables if table.name == name]


def _inches(panel: _Panel) -> tuple[float, float]:
    rows, columns = panel.values.shape
    if panel.values.size > _MOST_LABELS:
        cell = _PLAIN_INCHES / max(rows, columns)
        return max(columns * cell, 2), max(rows * cell, 0.4)
    lines = [label.split("\n") for label in panel.labels.flat]
    width = 0.08 + 0.062 * max(len(line) for label in lines for line in label)
    return columns * width, rows * (0.08 + 0.12 * max(map(len, lines)))


def _ticks(start: int, stop: int, inches: float) -> range:
    """A power of two apart."""
    return range(start, stop, 1 << int((stop - start) / inches * 0.3).bit_length())


def _draw(panels: Sequence[_Panel], colormap: str) -> Any:
    try:
        matplotlib = importlib.import_module("matplotlib")
    except ImportError:
        raise UnsupportedError("pictures need matplotlib\n  hint: run `pip install matplotlib`") from None
    if colormap not in matplotlib.colormaps:
        raise Error(f"colormap must be the name of one of matplotlib's, such as 'turbo', but got {colormap!r}")
    # Inches round each panel, for its ticks, title and key.
    left, right, above, below = 0.7, 1.0, 0.4, 0.5
    shrinks = [min(1, _LARGEST_INCHES / max(_inches(panel))) for panel in panels]
    sizes = [np.multiply(_inches(panel), shrink) for panel, shrink in zip(panels, shrinks, strict=True)]
    whole = np.array([left + max(5, *(size[0] for size in sizes)) + right, sum(above + h + below for _, h in sizes)])
    # Not through pyplot, which would choose a window system and keep the figure for ever.
    figure = importlib.import_module("matplotlib.figure").Figure(figsize=whole)
    top = whole[1]
    for panel, (width, height), shrink in zip(panels, sizes, shrinks, strict=True):
        bottom = top - above - height
        top = bottom - below
        grid = figure.add_axes(np.array([left, bottom, width, height]) / np.tile(whole, 2))
        key = figure.add_axes(np.array([left + width + 0.12, bottom, 0.12, height]) / np.tile(whole, 2))
        values = np.ma.masked_less(panel.values, 0)
        least, most = (0, _BANKS - 1) if panel.meaning == "bank" else (values.min(), values.max())
        least, most = (0, 0) if values.count() == 0 else (int(least), int(most))
        image = grid.imshow(values, colormap, vmin=least - 0.5, vmax=most + 0.5, aspect="auto", interpolation="nearest")
        figure.colorbar(image, cax=key, ticks=_ticks(least, most + 1, height)).set_label(panel.meaning, fontsize=8)
        grid.set_title(panel.title, loc="left", fontsize=10, parse_math=False)
        grid.set(yticks=_ticks(0, values.shape[0], height), xticks=_ticks(0, values.shape[1], width))
        for axes in (grid, key):
            axes.tick_params(labelsize=8)
        if values.size > _MOST_LABELS:
            continue
        grid.hlines(np.arange(0.5, values.shape[0] - 1), *grid.get_xlim(), colors="white", linewidth=0.4)
        grid.vlines(np.arange(0.5, values.shape[1] - 1), *grid.get_ylim(), colors="white", linewidth=0.4)
        brightness = image.to_rgba(values)[..., :3] @ [0.3, 0.59, 0.11]
        for (row, column), label in np.ndenumerate(panel.labels):
            colour = "black" if brightness[row, column] > 0.45 else "white"
            grid.text(column, row, label, ha="center", va="center", fontsize=7 * shrink, color=colour)
    return figure


def _save(figure: Any, folder: Path, name: str, formats: str | Sequence[str]) -> None:
    listed = formats.split(",") if isinstance(formats, str) else formats
    endings = ["pdf", "png", "svg"] if formats == "all" else [str(ending).strip().lower() for ending in listed]
    known = figure.canvas.get_supported_filetypes()
    if not endings or not all(ending in known for ending in endings):
        raise Error(f"formats must be 'all' or among {', '.join(known)}, but got {formats!r}")
    folder.mkdir(parents=True, exist_ok=True)
    for ending in endings:
        figure.savefig(folder / f"{name}.{ending}", dpi=120)


def plot_layout(
    layout: Fragment | Layout | LoweredKernel | PrimFunc,
    save_directory: str | os.PathLike[str] | None = "./tmp",
    name: str = "layout",
    colormap: str | None = None,
    verbose: bool = False,
    formats: str | Sequence[str] = "pdf",
    view: str = "input",
    grid_shape: tuple[int, int] | None = None,
    *,
    buffer: str | Sequence[str] | None = None,
    corner: tuple[int, int] | None = None,
    dtype: object = None,
) -> Any:
    """Draws which thread and slot hold each element, or where in memory it lies. Returns matplotlib's Figure.

    Args:
        layout: A `T.Fragment` or a `T.Layout`; or a kernel or `T.prim_func`, for the layouts that were inferred in it.
        save_directory: The folder for the files, made if need be. None saves nothing.
        name: The files' name, without its ending.
        colormap: One of matplotlib's, by name.
        verbose: Whether to print each cell too.
        formats: "pdf", "png", "svg" or another of matplotlib's; several with commas or in a list; or "all" of those 3.
        view: For a `T.Layout`, "output" makes the cells the places in memory, and the labels the elements.
        grid_shape: The rows and columns in which to draw the cells. By default all axes but the last run down.
        buffer: For a kernel, the fragments and shared buffers to draw, by name. The default is all of them.
        corner: Draws only these first rows and columns. Up to 2,048 cells have labels.
        dtype: For a `T.Layout`, the type of the elements: their banks are then drawn, not their offsets.
    """
    if view not in ("input", "output"):
        raise Error(f"view must be 'input' or 'output', but got {view!r}")
    if (view == "output" or dtype is not None) and not isinstance(layout, Layout):
        raise Error(f"view='output' and dtype are for a T.Layout, but got {shown(layout)}")
    if isinstance(layout, (PrimFunc, LoweredKernel)):
        tables = _inferred(lower(layout) if isinstance(layout, PrimFunc) else layout, buffer)
    elif not isinstance(layout, (Fragment, Layout)):
        raise Error(f"plot_layout takes a T.Fragment, a T.Layout, a kernel or a T.prim_func, but got {shown(layout)}")
    elif buffer is not None:
        raise Error(f"buffer is for a kernel, but got {layout!r}")
    elif isinstance(layout, Layout) and math.prod(layout.get_output_shape()) > _MOST_CELLS:
        raise Error(f"{layout!r} is too large to draw: the most is {_MOST_CELLS} places")
    else:
        tables = [_core.layout_table(layout._layout)]

    panels = []
    for table in tables:
        shape = table.shape
        if isinstance(layout, Layout) and view == "output":
            shape = layout.get_output_shape()
            panel = _contents(table, shape)
        elif table.offsets:
            panel = _addresses(table, table.element_bits if dtype is None else DType(dtype).bits)
        else:
            panel = _holders(table)
        subject = f"{table.name} (line {table.line})" if table.name else name
        panels.append(_arranged(panel, subject, shape, grid_shape, corner))
    for panel in panels if verbose else ():
        rows = ("  ".join(label.replace("\n", ":") for label in row) for row in panel.labels)
        print(panel.title, *rows, sep="\n")
    figure = _draw(panels, colormap or "Spectral")
    if save_directory is not None:
        _save(figure, Path(save_directory), name, formats)
    return figure
