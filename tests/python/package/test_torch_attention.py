"""The kinds of attention in tegula.ops, and their gradients, against PyTorch's arithmetic in float64."""

import numpy as np
import pytest

import tegula
from support.operations import check, normal, on, torch
from tegula import ops


def reference(q, k, v, seen=True, change=None, scale=None):
    """The result and the log-sum-exp. `seen` and `change` work on all scores at once."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    scores, seen = change(scores) if change else scores, torch.as_tensor(seen).expand(scores.shape)
    any_seen = seen.any(-1, keepdim=True)
    scores = scores.masked_fill(~seen & any_seen, -torch.inf)
    return scores.softmax(-1) @ v * any_seen, scores.logsumexp(-1).masked_fill(~any_seen[..., 0], -torch.inf)


def heads(batch, query_heads, kv_heads, length, kv_length, dim, dtype=torch.float16):
    """The queries are laid out as a projection leaves them."""
    return normal(batch, length, query_heads, dim, dtype=dtype).transpose(1, 2), *normal(
        2, batch, kv_heads, kv_length, dim, dtype=dtype
    )


def distances(length, kv_length):
    return torch.arange(kv_length - length, kv_length)[:, None] - torch.arange(kv_length)


@on("cpu")
def test_gradients_with_grouped_heads_and_ragged_lengths(everywhere):
    seen = distances(135, 150) >= 0
    inputs = heads(1, 2, 1, 135, 150, 40)
    check(lambda *x: ops.attention(*x, causal=True), lambda *x: reference(*x, seen)[0], inputs)


@pytest.mark.parametrize("causal", [False, True])
def test_a_window_and_the_log_sum_exp_have_gradients(causal):
    distance = distances(200, 330)
    seen = (distance.abs() < 70) & ((distance >= 0) | (not causal))
    check(
        lambda *x: ops.attention(*x, causal=causal, window=70, scale=0.4, return_lse=True),
        lambda *x: reference(*x, seen, scale=0.4),
        heads(2, 4, 2, 200, 330, 16, torch.float32),
    )


@on("cpu")
def test_packed_sequences_see_only_themselves(everywhere):
    """One has no queries, one has more queries than keys, and the ends of both arrays belong to none."""
    offsets, kv_offsets = torch.tensor([[2, 40, 40, 60, 140], [0, 70, 75, 80, 200]], dtype=torch.int32)
    seen = torch.zeros(143, 210, dtype=torch.bool)
    for top, bottom, left, right in zip(offsets, offsets[1:], kv_offsets, kv_offsets[1:], strict=False):
        seen[top:bottom, left:right] = distances(bottom - top, right - left) >= 0
    check(
        lambda *x: ops.attention(*x, causal=True, offsets=offsets, kv_offsets=kv_offsets),
        lambda *x: reference(*x, seen)[0],
        heads(1, 1, 1, 143, 210, 32),
    )


@on("cpu", "sm_90a")
def test_what_is_not_finite_stays_in_its_packed_sequence(everywhere):
    """Each of the two key heads has its poison in other arrays, in the padding and in the second sequence."""
    offsets = torch.tensor([2, 40, 60, 60, 140], dtype=torch.int32)
    is_clean, is_poisoned = torch.ones(2, 150, dtype=torch.bool)
    is_clean[40:60] = is_poisoned[2:59] = is_poisoned[60:140] = False

    def results(q, k, v, dout):
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        out = ops.attention(*leaves, causal=True, offsets=offsets)
        return [x[:, :, is_clean] for x in (out, *torch.autograd.grad(out, leaves, dout))]

    arrays = *heads(1, 2, 2, 150, 150, 32), normal(1, 2, 150, 32)
    expected = results(*arrays)
    for pair in [(0, 1), (2, 3)]:
        poisoned = [x.clone() for x in arrays]
        for head, which in enumerate(pair):
            poisoned[which][0, head, is_poisoned, 5] = torch.inf if head else torch.nan
        torch.testing.assert_close(results(*poisoned), expected, rtol=2e-3, atol=2e-3)


@on("sm_90a")
def test_score_and_mask_functions_are_traced_with_what_they_capture(everywhere):
    slopes, documents = torch.tensor([0.5, 0.03]), (torch.arange(150) >= torch.tensor([[128], [30]])).int()

    def score_mod(score, b, h, q, k):
        return 3 * torch.tanh(score / 3) + slopes[h] * (k - q)

    def mask_mod(b, h, q, k):
        return (documents[b, q] == documents[b][k]) & (q >= k) & (q != 7)

    b, h, q, k = torch.meshgrid(*map(torch.arange, (2, 2, 150, 150)), indexing="ij")
    seen = (documents[b, q] == documents[b, k]) & (q >= k) & (q != 7)
    check(
        lambda *x: ops.attention(*x, score_mod=score_mod, mask_mod=mask_mod),
        lambda *x: reference(*x, seen, lambda scores: score_mod(scores, b, h, q, k))[0],
        heads(2, 2, 1, 150, 150, 32),
    )


def test_every_function_of_a_score_has_its_derivative():
    bias, shift = normal(9, dtype=torch.float32), torch.tensor(2)

    def score_mod(s, b, h, q, k):
        size = s.abs() + 1
        terms = s.sigmoid() * size.log() - size.sqrt() + size.rsqrt() / size + (-size).exp() + torch.exp2(s / 4)
        terms = terms + torch.log2(size) + size.log1p() + s**2 / 9 + size**1.5 / 9 + 1.1**s + s.relu() + s % 3
        terms = terms + s.clamp(-0.5, 0.5) + torch.minimum(s, -s / 2) + bias[q - k] * (s.floor() + (q + shift) // 3)
        return torch.where((k < q) | ~(h == 0), terms, (k % 2).to(torch.float32) - s)

    b, h, q, k = torch.meshgrid(*map(torch.arange, (1, 2, 9, 9)), indexing="ij")
    check(
        lambda *x: ops.attention(*x, score_mod=score_mod),
        lambda *x: reference(*x, change=lambda scores: score_mod(scores, b, h, q, k))[0],
        heads(1, 2, 2, 9, 9, 8, torch.float32),
    )


def through_an_alias(s, q, k):
    other = s
    other += k - q
    return s


SCALAR, BYTES = torch.tensor(0.25), torch.arange(9, dtype=torch.uint8)
TIMES = torch.arange(9, dtype=torch.float64) / 3 + 1.7e9
SPELLINGS = [
    lambda s, q, k: s.where(q >= k, -2.0) + SCALAR.where(q > 3, s),
    lambda s, q, k: s.clamp(max=0.3) + torch.clip(s, min=SCALAR) + torch.max(s, SCALAR) + s.min(-s),
    lambda s, q, k: torch.maximum(s, s * 1) + torch.minimum(s * 1, 2 * s - s) + torch.maximum(0 * s + s.floor(), s - s),
    lambda s, q, k: s * ((q > 2) + (k > 2)) + ~((q > 2) * (k > 2)) + ((q > 2) + 1 + (k > 4)),
    lambda s, q, k: s + ((q - k) * 99999) ** 2 % 7 + q * k * 2**28 % 5 + (1 << k + 30) % 3 + (k + (2**31 - 4)) % 3,
    lambda s, q, k: s + 3 ** (k + 20) % 5 + (-1) ** (k - q) + 2 ** (q - k) % 3 + (k.floor() & 1),
    lambda s, q, k: (s / 4) ** 5 + (s.floor() - 0.5) ** -2 + s**2.0 / 4 + s**0 + (s / 4 - 2) ** (k % 3),
    lambda s, q, k: 1e6 * torch.tanh(s / 1e6) + torch.where(q > k, 1.0, 0.0).sqrt(),
    lambda s, q, k: s + (TIMES[q] - TIMES[k]) + (BYTES[k] - 3) / 99 + ((k.double() + 2**40) - 2**40),
    lambda s, q, k: s * (s.new_ones(()) + q.new_ones(()) + q.new_ones((), dtype=torch.int32)),
    through_an_alias,
]


def test_spellings_mean_what_they_do_on_tensors():
    """Each has a head of its own."""

    def score_mod(s, b, h, q, k):
        return sum(torch.where(h == head, change(s * 1, q, k), 0) for head, change in enumerate(SPELLINGS))

    place = torch.meshgrid(*map(torch.arange, (1, len(SPELLINGS), 9, 9)), indexing="ij")
    check(
        lambda *x: ops.attention(*x, score_mod=score_mod),
        lambda *x: reference(*x, change=lambda scores: score_mod(scores, *place))[0],
        heads(1, len(SPELLINGS), 1, 9, 9, 8, torch.float32),
    )


def test_numpy_clips_by_its_keywords_and_keeps_nan():
    q, k, v = heads(1, 1, 1, 9, 9, 8, torch.float32)
    q[0, 0, 3, 0] = torch.nan
    found = ops.attention(q, k, v, score_mod=lambda s, *_: np.clip(s, a_min=-0.1, a_max=0.2).relu())
    torch.testing.assert_close(found, reference(q, k, v, change=lambda s: s.clamp(0, 0.2))[0], equal_nan=True)


def test_a_bias_of_the_lowest_float_hides_whole_tiles():
    bias = torch.zeros(140).masked_fill(torch.arange(140) < 130, torch.finfo(torch.float32).min)
    seen = (torch.arange(140) >= 130) & (torch.arange(140) % 4 > 0)
    options = {
        "score_mod": lambda score, b, h, q, k: score + bias[k],
        "mask_mod": lambda b, h, q, k: torch.logical_and(k % 4, q.to("cpu") + 1),  # Not by their bits.
    }
    check(lambda *x: ops.attention(*x, **options), lambda *x: reference(*x, seen)[0], heads(1, 1, 1, 5, 140, 8))


@on("cpu", "sm_90a")
@pytest.mark.parametrize("has_bias", [False, True])
def test_rows_of_huge_scores_have_the_right_weights_going_back(everywhere, has_bias):
    """Their scores are equal in threes, or, under the bias, all equal."""
    q, k, v = heads(1, 1, 1, 8, 9, 32)
    bias = torch.tensor([0, -1e9, torch.finfo(torch.float32).min, -1e20] * 2)
    if not has_bias:
        q, k = q * 10 ** (torch.arange(8) / 2)[:, None].half(), k[:, :, :3].repeat(1, 1, 3, 1) * 3000
    out = ops.attention(q, k, v.requires_grad_(), score_mod=(lambda s, b, h, i, j: s + bias[i]) if has_bias else None)
    weights = (q.float() @ k.float().mT / 32**0.5 + bias[:, None] * has_bias).softmax(-1)
    found = torch.autograd.grad(out, v, torch.eye(8, 32).half().expand(out.shape))[0]
    torch.testing.assert_close(found[..., :8].mT.float(), weights, rtol=2e-3, atol=2e-3)


def test_the_gradient_is_refused_where_it_must_repeat_exactly():
    out = ops.attention(*(x.requires_grad_() for x in heads(1, 2, 2, 9, 9, 8, torch.float32)))
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(tegula.UnsupportedError, match="not deterministic"):
            out.sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)


def test_tiles_that_a_mask_empties_are_never_read():
    from torch.nn.attention.flex_attention import and_masks

    q, k, v = heads(1, 1, 1, 40, 9000, 8, torch.float32)
    k[:, :, 128:8448] = v[:, :, 128:8448] = torch.nan
    limit = torch.tensor([8500])
    mask = and_masks(lambda b, h, i, j: (j < 100) | (j >= limit[0]), lambda b, h, i, j: j != i)
    for limit[0] in (8500, 8700):  # What it captures is read at each call.
        seen = mask(torch.tensor(0), 0, torch.arange(40)[:, None], torch.arange(9000))
        check(
            lambda *x: ops.attention(*x, mask_mod=mask),
            lambda *x, seen=seen: reference(*map(torch.nan_to_num, x), seen)[0],
            (q, k, v),
        )


def paged(lengths, page, kv_heads, dim, dtype):
    """Keys and values in shuffled pages whose unused places hold NaN, the table, and each sequence's own."""
    most = -(-max(lengths) // page)
    table = torch.randperm(len(lengths) * most).view(-1, most).int()
    own = normal(2, len(lengths), most * page, kv_heads, dim, dtype=torch.float32)
    for sequence, length in enumerate(lengths):
        own[:, sequence, length:] = torch.nan
    pages = own.view(2, -1, page, kv_heads, dim)[:, table.flatten().argsort()].to(dtype)
    own = own.to(dtype).double().transpose(2, 3)
    return pages, table, [own[:, None, sequence, :, :length] for sequence, length in enumerate(lengths)]


@pytest.mark.parametrize(
    "page, length, window, dtype",
    [(128, 1, None, torch.bfloat16), (5, 3, 90, torch.float8_e4m3fn)],
    ids=["whole", "fp8"],
)
@on("sm_90a")
def test_a_paged_cache_is_decoded(everywhere, page, length, window, dtype):
    lengths = [333, 0, 2, 64]
    pages, table, own = paged(lengths, page, 2, 32, dtype)
    for row, end in zip(table, lengths, strict=True):  # Pages that no query sees may have been given back.
        row[: max(end - length + 1 - (window or end), 0) // page] = table[1, 0]
    table[1:, -1] = -1
    q = normal(4, 6, length, 32, dtype=torch.bfloat16) * 2.0**20  # Beyond float16.
    options = {"window": window, "k_scale": 2.0**-20, "v_scale": 3, "return_lse": True}
    found = ops.paged_attention(q, *pages, table, torch.tensor(lengths), **options)
    for sequence, (k, v) in enumerate(own):
        distance = distances(length, lengths[sequence])
        seen = (distance >= 0) & (distance < (window or 1000))
        expected = reference(q[None, sequence].double(), k * 2.0**-20, v * 3, seen)
        for ours, theirs, tolerance in zip(found, expected, (3e-2, 1e-4), strict=True):
            torch.testing.assert_close(ours[sequence].double(), theirs[0], rtol=tolerance, atol=tolerance)


@on("sm_80")
def test_latent_attention_takes_its_values_from_its_keys(everywhere):
    pages, table, own = paged([150, 70], 64, 1, 192, torch.float16)
    q = normal(2, 16, 1, 192)
    found = ops.latent_attention(q, pages[0], table, torch.tensor([150, 70]).int(), 128, scale=0.1)
    expected = torch.cat(
        [reference(one[None].double(), k, k[..., :128], scale=0.1)[0] for one, (k, _) in zip(q, own, strict=True)]
    )
    torch.testing.assert_close(found.double(), expected, rtol=2e-3, atol=2e-3)


def test_functions_are_traced_under_torch_compile():
    slopes = torch.tensor([0.5, 0.03])

    def attend(q, k, v):
        score_mod = lambda score, b, h, i, j: torch.tanh(score) + slopes[h] * (j - i)  # noqa: E731
        return ops.attention(q, k, v, score_mod=score_mod, mask_mod=lambda b, h, i, j: i >= j, window=5)

    distance = distances(9, 9)
    check(
        torch.compile(attend, fullgraph=True, backend="aot_eager"),
        lambda *x: reference(
            *x, (distance >= 0) & (distance < 5), lambda s: s.tanh() - slopes[:, None, None] * distance
        )[0],
        heads(1, 2, 2, 9, 9, 8, torch.float32),
    )


def test_a_hugging_face_model_takes_it_in_one_line():
    transformers = pytest.importorskip("transformers")
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
    }
    extras = {"sliding_window": 4, "attn_logit_softcapping": 0.02}
    config = transformers.Gemma2Config(vocab_size=50, num_hidden_layers=2, pad_token_id=0, **sizes, **extras)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    tokens, results = torch.tensor([[0, 0, 0, 5, 6, 7, 8], [3, 4, 5, 6, 7, 8, 9]]), []
    for name in ("eager", ops.use_in_transformers()):
        model.set_attn_implementation(name)
        options = {"max_new_tokens": 2, "min_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
        results.append(
            [model.generate(part, attention_mask=part > 0, **options).logits for part in (tokens, tokens[1:])]
        )
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-6)


Q, PAGES, ONE = torch.ones(1, 2, 4, 8), torch.ones(3, 4, 2, 8), torch.ones(1, dtype=torch.int32)
TABLES = [torch.ones(4) for _ in range(5)]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"window": 0}, "`window` must be at least 1"),
        ({"offsets": [0, 4]}, "`offsets` must be an array"),
        ({"offsets": torch.tensor([0.0, 4.0])}, "int32 or int64"),
        ({"offsets": torch.tensor([0, 4]), "kv_offsets": torch.tensor([0])}, "two offsets of shape"),
        ({"offsets": torch.tensor([0, 5])}, "offsets must rise"),
        ({"mask_mod": Q}, "`mask_mod` must be a function"),
        ({"mask_mod": lambda b, h, q, k: q > k and k > 0}, "cannot branch"),
        ({"mask_mod": lambda b, h, q, k: Q[b, h]}, "2 indices to a tensor of 4 axes"),
        ({"mask_mod": lambda b, h, q, k: sum(table[q] for table in TABLES)}, "at most 4 tensors"),
        ({"mask_mod": lambda b, h, q, k: Q.numpy()[q]}, "only PyTorch's tensors"),
        ({"score_mod": lambda s, *_: s.to(torch.int8)}, "cannot convert to torch.int8"),
        ({"score_mod": lambda s, *_: torch.erfinv(s)}, "cannot use `erfinv`"),
        ({"score_mod": lambda s, *_: s.add_(1)}, "cannot use `add_`"),
        ({"score_mod": lambda s, *_: torch.relu_(s)}, "change nothing in place"),
        ({"score_mod": lambda s, *_: torch.clamp(s, 0, out=s)}, "the keyword `out`"),
        ({"score_mod": lambda s, *_: torch.add(s, s, alpha=2)}, "the keyword `alpha`"),
        ({"score_mod": lambda s, *_: torch.exp(input=s)}, "the keyword `input`"),
        ({"score_mod": lambda s, *_: torch.max(s, 0)}, "`max` along an axis"),
        ({"score_mod": lambda s, *_: s.max()}, "`max` with 1 operands"),
        ({"score_mod": lambda s, *_: np.add.outer(s, s)}, "cannot use `add.outer`"),
        ({"score_mod": lambda s, *_: s if s.is_cuda else -s}, "cannot use `is_cuda`"),
        ({"score_mod": lambda s, *_: s.to("float16")}, "cannot convert to float16"),
        ({"mask_mod": lambda b, h, q, k: h in {0, 1}}, "a set or a dict"),
        ({"mask_mod": lambda b, h, q, k: Q[q] != Q[k]}, "1 indices to a tensor of 4 axes"),
        ({"mask_mod": lambda b, h, q, k: TABLES[0][q > k]}, "a bool as an index"),
        ({"score_mod": lambda s, b, *_: torch.ones(1, requires_grad=True)[b]}, "gets no gradient"),
    ],
)
def test_what_attention_cannot_take_is_named(options, message):
    with pytest.raises(tegula.Error, match=message):
        ops.attention(Q, Q, Q, **options)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: ops.paged_attention(Q, PAGES.half(), PAGES.half(), ONE[None], ONE), "`k_pages` is float16"),
        (lambda: ops.paged_attention(Q, PAGES[0], PAGES[0], ONE[None], ONE), "pages of shape"),
        (lambda: ops.paged_attention(Q, PAGES, PAGES, ONE, ONE), "a row of the page table"),
        (lambda: ops.paged_attention(Q, PAGES, PAGES, ONE[None], ONE * 5), "more than its pages hold"),
        (lambda: ops.paged_attention(Q, PAGES, PAGES, torch.tensor([[0, 3]]).int(), ONE * 5), "the cache lacks"),
        (lambda: ops.latent_attention(Q, PAGES, -ONE[None], ONE, 4), "the cache lacks"),
        (
            lambda: ops.paged_attention(Q.clone().requires_grad_(), PAGES, PAGES, ONE[None], ONE).sum().backward(),
            "no derivative",
        ),
        (lambda: ops.attention(Q[:, :, :2], Q, Q, offsets=ONE), "needs `kv_offsets` too"),
        (lambda: ops.latent_attention(Q, PAGES, ONE[None], ONE, 9), "`value_dim` must be at most"),
    ],
)
def test_other_mistakes_are_named(call, message):
    with pytest.raises(tegula.Error, match=message):
        call()
