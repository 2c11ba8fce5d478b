"""Tegula's attention behind the attention interface of Hugging Face's transformers."""

from __future__ import annotations

import importlib
from typing import Any

from tegula import ops
from tegula._core import UnsupportedError

torch: Any = importlib.import_module("torch")


def register() -> str:
    transformers: Any = importlib.import_module("transformers")
    transformers.AttentionInterface.register("tegula", _attend)
    # It holds padding, windows and packing alike, and is None where the causal mask says it all.
    transformers.AttentionMaskInterface.register("tegula", transformers.masking_utils.sdpa_mask)
    return "tegula"


def _element(table: Any, *indices: Any) -> Any:
    """An axis of extent 1 is broadcast."""
    return table[tuple(0 if extent == 1 else index for extent, index in zip(table.shape, indices, strict=True))]


def _attend(
    layer: Any,
    q: Any,
    k: Any,
    v: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    position_bias: Any = None,
    s_aux: Any = None,
    **others: Any,
) -> tuple[Any, None]:
    if dropout:
        raise UnsupportedError("Tegula's attention has no dropout\n  hint: call model.eval(), or set the dropout to 0")
    for name in ("output_attentions", "head_mask", "cache", "indices"):
        if others.get(name) is not None and others[name] is not False:
            raise UnsupportedError(f"Tegula's attention does not take `{name}`")
    mask = attention_mask
    causal = mask is None and q.shape[2] > 1 and (getattr(layer, "is_causal", True) if is_causal is None else is_causal)
    if causal:  # Any more keys are the empty part of a static cache.
        k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
    hides = mask is not None and mask.dtype == torch.bool
    biases = [bias for bias in (position_bias, None if hides else mask) if bias is not None]

    def score_mod(score: Any, *place: Any) -> Any:
        score = softcap * torch.tanh(score / softcap) if softcap else score
        for bias in biases:
            score = score + _element(bias, *place)
        return score

    result = ops.attention(
        q,
        k,
        v,
        causal=causal,
        scale=scaling,
        score_mod=score_mod if softcap or biases else None,
        mask_mod=(lambda *place: _element(mask, *place)) if hides else None,
        return_lse=s_aux is not None,
    )
    if s_aux is not None:  # Each head has a sink: one more key, with this score and no value.
        result = (result[0] * torch.sigmoid(result[1] - s_aux[:, None])[..., None]).to(q.dtype)
    return result.transpose(1, 2).contiguous(), None
