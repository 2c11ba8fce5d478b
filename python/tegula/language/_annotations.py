"""Annotations and hints."""

from __future__ import annotations

from collections.abc import ItemsView, Mapping
from typing import Any

from tegula.language._errors import core, error, flag, plain_text, shown, whole
from tegula.language._layouts import Fragment, Layout, PartialFragment
from tegula.language._trace import builder, current
from tegula.language._values import node, operand

__all__ = [
    "annotate_l2_hit_ratio",
    "annotate_layout",
    "annotate_min_blocks_per_sm",
    "annotate_pass_configs",
    "annotate_restrict_buffers",
    "annotate_safe_value",
    "assume",
    "func_attr",
    "use_swizzle",
]


def _items(mapping: Any, operation: str) -> ItemsView[Any, Any]:
    if not isinstance(mapping, Mapping):
        raise error(f"{operation} takes a dict, not {shown(mapping)}")
    return mapping.items()


def annotate_layout(layout_map: Mapping[Any, Any]) -> None:
    """Gives fragments a T.Fragment, and shared buffers or global tensors a T.Layout or a bare function."""
    for buffer, layout in _items(layout_map, "T.annotate_layout"):
        target = operand(buffer, "T.annotate_layout")
        if isinstance(layout, PartialFragment):
            continue
        if isinstance(layout, Fragment):
            core.annotate_threads(builder(), target, layout._layout)
        else:
            order = layout if isinstance(layout, Layout) else Layout(buffer.shape, layout)
            core.annotate_memory(builder(), target, order._layout)


def annotate_safe_value(safe_value_map: Mapping[Any, Any]) -> None:
    """Makes reads outside each tensor give its value instead of 0."""
    for tensor, value in _items(safe_value_map, "T.annotate_safe_value"):
        core.annotate_safe_value(builder(), operand(tensor, "T.annotate_safe_value"), node(value))


def annotate_restrict_buffers(*buffers: Any) -> None:
    """Says that these tensors may overlap."""
    for tensor in buffers:
        core.annotate_overlap(builder(), operand(tensor, "T.annotate_restrict_buffers"))


def annotate_pass_configs(configs: Mapping[Any, object]) -> None:
    """Sets `pass_configs` from the body."""
    current().pass_configs.update(_items(configs, "T.annotate_pass_configs"))


def assume(cond: Any) -> None:
    """Promises that `cond` holds from here to the end of the block."""
    core.assume(builder(), node(cond))


def use_swizzle(panel_size: int, order: str = "row", enable: bool = True) -> None:
    """A hint on the order in which blocks run."""
    core.use_swizzle(builder(), whole(panel_size, "panel_size"), plain_text(order), flag(enable, "enable"))


def annotate_l2_hit_ratio(l2_hit_ratio_map: Mapping[Any, float]) -> None:
    """Has no effect."""
    for tensor, ratio in _items(l2_hit_ratio_map, "T.annotate_l2_hit_ratio"):
        name = operand(tensor, "T.annotate_l2_hit_ratio").name
        if not isinstance(ratio, (int, float)) or not 0 <= ratio <= 1:
            raise error(f"the hit ratio of `{name}` must be from 0 to 1, not {shown(ratio)}")


def func_attr(attrs: Mapping[str, object]) -> None:
    """Has no effect."""
    _items(attrs, "T.func_attr")


def annotate_min_blocks_per_sm(n: int) -> None:
    """Has no effect."""
    whole(n, "the number of blocks", 1)
