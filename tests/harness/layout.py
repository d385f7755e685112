"""Where a case's tensors lie in their buffers, and the C structs that say so. Needs no data and no device."""

from dataclasses import dataclass, replace

from tests.harness import binding
from tests.harness.case import FP8, Packed, Padded, Paged, View, tokens_of

AXES = "bshd"
ITEM_BYTES = {"f64": 8, "i64": 8, "f32": 4, "i32": 4, "f16": 2, "bf16": 2, "e4m3": 1, "e5m2": 1, "bool": 1}
MAIN_TENSORS = ("q", "k", "v", "o", "d_o", "dq", "dk", "dv")
JUNK_STRIDE = 2**41 + 3
DEVICE_DROPOUT_SHARE = 0x7FFFFFFF_FFFFFFF3  # of the seed and of the offset; the sums carry between halves


@dataclass(frozen=True)
class Place:
    """A [batch, token, head, dim] view of a buffer, in elements. An axis that the tensor lacks has size 1."""

    buffer: str
    dtype: str
    shape: tuple
    strides: tuple
    offset: int = 0
    junk: bool = False

    @property
    def end_byte(self):
        span = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (self.offset + (span if all(self.shape) else 0)) * ITEM_BYTES[self.dtype]

    @property
    def distinct_shape(self):
        """The shape with each broadcast axis cut to one element."""
        return tuple(size if stride else min(size, 1) for size, stride in zip(self.shape, self.strides, strict=True))


def place(name, dtype, shape, view):
    sizes, strides, stride = dict(zip(AXES, shape, strict=True)), dict.fromkeys(AXES, 0), view.step
    for axis in reversed(view.order):
        if axis not in view.broadcast:
            stride += view.token_gap if axis == "s" else 0
            if axis == view.far:
                stride = max(stride, -(-view.reach // (64 * (sizes[axis] - 1))) * 64)
            strides[axis] = stride
            stride = stride * max(sizes[axis], 1) + (view.gap if axis == view.order[-1] else 0)
    return Place(name, dtype, shape, tuple(strides.values()), view.offset, view.junk)


def all_but(axes):
    return "".join(axis for axis in AXES if axis not in axes)


def leading_shape(case, side):
    if isinstance(side, Paged):
        return side.page_count, side.page_size
    return 1 if isinstance(side, Packed) else case.sequences, tokens_of(side)


def view_of(case, name):
    default = case.views.get("all", View()) if name in MAIN_TENSORS else View("bhsd")
    return case.views.get(name, default)


def fuse(case, places, names):
    """Lays the tensors side by side along one axis of one buffer, in the view of the first."""
    first, axis = places[names[0]], AXES.index(case.fused_axis)

    def resized(shape, size):
        return (*shape[:axis], size, *shape[axis + 1 :])

    all_shape = resized(first.shape, sum(places[name].shape[axis] for name in names))
    whole = place("+".join(names), first.dtype, all_shape, view_of(case, names[0]))
    for name in names:
        shape = places[name].shape
        assert (resized(shape, 0), places[name].dtype) == (resized(all_shape, 0), first.dtype), f"cannot fuse {names}"
        places[name] = replace(whole, shape=shape)
        whole = replace(whole, offset=whole.offset + shape[axis] * whole.strides[axis])


def large_tensors(case):
    """(name, dtype, shape, the axes that must broadcast) of each tensor that may have a View."""
    rows, keys = leading_shape(case, case.q), leading_shape(case, case.keys)
    q, o = (*rows, case.heads, case.dim), (*rows, case.heads, case.v_dim)
    k, v = (*keys, case.kv_heads, case.dim), (*keys, case.kv_heads, case.v_dim)
    lse = ("f64" if case.dtype == "f64" else "f32", (*rows, case.heads, 1), "")
    bias = (case.bias, (*rows, case.heads, tokens_of(case.keys)), all_but(case.bias_axes))
    yield from (("q", case.dtype, q, ""), ("k", case.kv_type, k, ""), ("v", case.kv_type, v, ""))
    yield "o", case.o_type, o, ""
    if case.lse:
        yield "lse", *lse
    if case.bias:
        yield "bias", *bias
    if "backward" in case.passes:
        yield from ((name, case.dtype, shape, "") for name, shape in (("d_o", o), ("dq", q), ("dk", k), ("dv", v)))
        if case.d_lse:
            yield "d_lse", *lse
        if case.d_bias:
            yield "d_bias", *bias


def small_tensors(case):
    """(name, dtype, shape, view) of the lengths, the values by head and the scalars."""
    batch, dense = case.sequences, View()
    for suffix, side in (("q", case.q), ("kv", case.keys)):
        if isinstance(side, Packed):
            yield f"cu_seqlens_{suffix}", "i32", (1, 1, 1, batch + 1), dense
        if isinstance(side, Padded | Paged) or (isinstance(side, Packed) and side.gaps):
            yield f"seqlens_{suffix}", "i32", (1, 1, 1, batch), dense
        if isinstance(side, Paged):
            yield "page_table", "i32", (batch, 1, 1, side.max_pages), View(gap=side.table_gap)
    if case.alibi:
        yield "alibi_slopes", "f32", (batch, 1, case.heads, 1), View(broadcast=all_but(case.alibi))
    for name, dtype in (("q", case.dtype), ("k", case.kv_type), ("v", case.kv_type)):
        if case.descale is not None and dtype in FP8:
            yield f"{name}_descale", "f32", (batch, 1, case.kv_heads, 1), View(broadcast=all_but(case.descale))
    for name, dtype, count, wanted in (
        ("sinks", "f32", case.heads, case.sinks),
        ("d_sinks", "f32", case.heads, case.d_sinks and "backward" in case.passes),
        ("dropout_seed_device", "i64", 1, case.dropout_on_device),
        ("dropout_offset_device", "i64", 1, case.dropout_on_device),
        ("out_scale", "f32", 1, case.out_scale is not None),
        ("out_amax", "f32", 1, case.out_amax),
    ):
        if wanted:
            yield name, dtype, (1, 1, count, 1), dense


def lay_out(case):
    """Each tensor's Place, by the name of its field in regard.h."""
    places = {name: place(name, *rest) for name, *rest in small_tensors(case)}
    for name, dtype, shape, broadcast in large_tensors(case):
        view = view_of(case, name)
        places[name] = place(name, dtype, shape, view.but(broadcast=broadcast) if broadcast else view)
    if case.fused:
        fuse(case, places, list(case.fused))
        if "dq" in places:
            fuse(case, places, [f"d{name}" for name in case.fused])
    if case.latent:
        places["v"] = replace(places["k"], shape=places["v"].shape)
    return places


def point_at_tensors(struct, places, addresses):
    for name, kind in struct._fields_:
        if (at := places.get(name)) is None:
            continue
        address = addresses[at.buffer] + at.offset * ITEM_BYTES[at.dtype]
        strides = [
            JUNK_STRIDE if at.junk and size == 1 else step for size, step in zip(at.shape, at.strides, strict=True)
        ]
        if kind is binding.Tensor:
            setattr(struct, name, binding.Tensor(address, binding.DTYPES[at.dtype], 0, *strides))
        elif kind is binding.HeadValues:
            setattr(struct, name, binding.HeadValues(address, strides[0], strides[2]))
        else:
            setattr(struct, name, address)
    return struct


def flags_of(case):
    wanted = {
        binding.CAUSAL: case.causal,
        binding.TOP_LEFT: case.top_left,
        binding.HAS_LEFT: case.left is not None,
        binding.HAS_RIGHT: case.right is not None,
        binding.HAS_SCALE: case.scale is not None,
        binding.DETERMINISTIC: case.deterministic,
        binding.BATCH_INVARIANT: case.batch_invariant,
        binding.ALLOW_TF32: case.tf32,
    }
    return sum(flag for flag, on in wanted.items() if on)


def mask_shape(case):
    """batch, heads, seq_q and seq_kv. An axis that it shares has the call's size for an odd seed, and else 1."""
    planes = zip("bh", (case.sequences, case.heads), strict=True)
    lengths = (
        max(side.lengths, default=0) + case.mask.spare if isinstance(side, Packed | Paged) else tokens_of(side)
        for side in (case.q, case.keys)
    )
    return (*(size if axis in case.mask.axes or case.seed % 2 else 1 for axis, size in planes), *lengths)


def describe_mask(case):
    """Its memory serves only for planning."""
    flags = binding.BY_BATCH * ("b" in case.mask.axes) + binding.BY_HEAD * ("h" in case.mask.axes)
    return binding.Mask(None, 2**50, binding.MASK_KINDS[case.mask.kind], flags, *mask_shape(case), case.mask.bitmaps)


def describe(case, places, addresses=None, **fields):
    """The regard_problem, and the arguments of each pass. Without addresses they serve only for planning."""
    addresses = addresses or {at.buffer: (index + 1) << 40 for index, at in enumerate(places.values())}
    problem = binding.Problem(
        flags=flags_of(case),
        batch=case.sequences,
        seq_q=tokens_of(case.q),
        heads_q=case.heads,
        heads_kv=case.heads_kv or 0,
        dim_qk=case.dim,
        dim_v=case.dim_v or 0,
        window_left=case.left or 0,
        window_right=case.right or 0,
        scale=case.scale or 0.0,
        softcap=case.softcap,
        dropout_p=case.dropout,
        sm_margin=case.sm_margin,
        max_seqlen_q=case.hints[0],
        max_seqlen_kv=case.hints[1],
        **fields,
    )
    if case.mask:
        problem.mask = describe_mask(case)
    if case.dropout:
        share = DEVICE_DROPOUT_SHARE if case.dropout_on_device else 0
        problem.dropout_seed, problem.dropout_offset = ((value - share) % 2**64 for value in case.dropout_state)
    if isinstance(keys := case.keys, Paged):
        problem.max_pages, problem.page_count, problem.page_size = keys.max_pages, keys.page_count, keys.page_size
        problem.page_table_stride = places["page_table"].strides[0] if keys.table_gap else 0
    else:
        problem.seq_kv = tokens_of(keys)
    kinds = {"forward": binding.ForwardArgs, "backward": binding.BackwardArgs}
    args = {name: point_at_tensors(kinds[name](), places, addresses) for name in case.passes}
    return point_at_tensors(problem, places, addresses), args
