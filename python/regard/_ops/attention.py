"""regard.attention. A call that needs only a kernel spends nearly all its time in C."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from regard._arguments import window_bounds
from regard._binding.call import Call, tf32_by_default
from regard._C import try_forward
from regard._function.score import ScoreFunction, trace_score
from regard._mask.mask import Mask, mask_fields
from regard._ops.autograd import attend, attend_fields


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = (None, None),
    align: Literal["bottom_right", "top_left"] = "bottom_right",
    mask: Mask | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    score: ScoreFunction | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    seqlens_q: Tensor | None = None,
    seqlens_kv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_kv: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_kv: int | None = None,
    page_table: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    out_scale: Tensor | None = None,
    out_amax: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    deterministic: bool | None = None,
    batch_invariant: bool = False,
    allow_tf32: bool | None = None,
    sm_margin: int | None = None,
    return_lse: bool = False,
    return_max_logit: bool = False,
    engine: str | None = None,
) -> Any:
    """Exact scaled dot-product attention, with gradients for q, k, v, bias, sinks, alibi_slopes and what `score` reads.

    Args:
        q: [batch, tokens, heads, dim], or [tokens, heads, dim] with `cu_seqlens_q`. Any strides will do.
        k, v: The same forms, by `cu_seqlens_kv`, or [pages, page_size, heads, dim] with `page_table`. q's head count
            is a multiple of theirs, and v's head dim is free.
        causal: Hides the keys right of the diagonal.
        window: How many keys a query sees left and right of the diagonal; None is no bound.
        align: Where the diagonal lies when the query and key lengths differ.
        mask: Hides the keys that it does not show, besides those that `causal` and `window` hide.
        scale: Multiplies the scores; by default 1 / sqrt(dim).
        softcap: Turns each score s into softcap * tanh(s / softcap).
        score: `score(s, b, h, q, k)` replaces each score, after the softcap and before the bias, as FlexAttention's
            score function does.
        bias: Broadcasts to [batch, heads, queries, keys]. A float is added; a bool keeps the keys where it is true.
        alibi_slopes: [heads] or [batch, heads].
        sinks: [heads]: one more logit in each softmax, with no value.
        dropout_p: Follows torch's generator for the device.
        seqlens_q, seqlens_kv: int32 [batch]: the used lengths.
        cu_seqlens_q, cu_seqlens_kv: int32 [batch + 1]: the first token of each packed sequence.
        max_seqlen_q, max_seqlen_kv: Hints. A wrong one can cost speed, never correctness.
        page_table: int32 [batch, max_pages]. Needs `seqlens_kv`.
        q_descale, k_descale, v_descale: For FP8 tensors: one value, or [batch, KV heads].
        out_scale, out_amax, out_dtype: For an FP8 q: o's factor, a place for max |o| before it, and o's dtype.
        out: Receives o, in its own layout.
        deterministic: The same gradient bits on every run. None follows `torch.use_deterministic_algorithms`.
        batch_invariant: A sequence's o and lse have the same bits whatever else is in the batch.
        allow_tf32: A GPU may round fp32 operands to TF32. None follows torch's setting for matrix products.
        sm_margin: How many SMs the persistent kernels of both passes leave free, so that communication can overlap.
        return_lse: Also return each row's log-sum-exp, [batch, heads, tokens] or [heads, tokens].
        return_max_logit: Also return each row's largest logit, in lse's shape, with no gradient.
        engine: Pins an engine by name.

    Returns:
        o, or a tuple of o and then lse and max_logit as asked.
        o has q's shape with v's head dim, and q's order of strides.

    Raises:
        ValueError: An argument breaks a rule.
        NotImplementedError: No engine takes the problem. The message has each one's reason.
    """
    left, right = window_bounds(window)
    mask_data, mask_shape = (None, None) if mask is None else mask_fields(mask)
    if allow_tf32 is None:
        allow_tf32 = tf32_by_default(q)
    # The fields of a Call, which would take as long to construct as the rest of this function.
    fields = (
        q, k, v, bias, sinks, alibi_slopes, seqlens_q, seqlens_kv, cu_seqlens_q, cu_seqlens_kv, page_table,
        q_descale, k_descale, v_descale, out_scale, None, mask_data, causal, left, right, align, scale, softcap,
        dropout_p, max_seqlen_q, max_seqlen_kv, out_dtype, deterministic, batch_invariant, allow_tf32, sm_margin,
        engine, mask_shape, return_lse, out, out_amax,
    )  # fmt: skip
    if score is not None or return_max_logit is not False:
        if not isinstance(return_max_logit, bool):
            raise ValueError(f"return_max_logit is {return_max_logit!r}, but it must be True or False")
        return attend(Call(*fields), None if score is None else trace_score(score, q, k), return_max_logit)
    result = None if is_dynamo_compiling() else try_forward(*fields)
    return attend_fields(fields, return_lse) if result is None else result
