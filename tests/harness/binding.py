"""regard.h through ctypes."""

import ctypes
import os
from ctypes import POINTER, byref, c_char, c_char_p, c_double, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("REGARD_BUILD") or ROOT / "build").resolve()

OK, INVALID, UNSUPPORTED, DEVICE_ERROR = range(4)
CPU, CUDA = range(2)
CAUSAL, TOP_LEFT, HAS_LEFT, HAS_RIGHT, HAS_SCALE, DETERMINISTIC, BATCH_INVARIANT = (1 << bit for bit in range(7))
ALLOW_TF32 = 1 << 7
DTYPES = {"f32": 1, "f16": 2, "bf16": 3, "e4m3": 4, "e5m2": 5, "bool": 6, "f64": 7, "i32": 8, "i64": 9}
MASK_KINDS = {"function": 1, "dense": 2, "intervals": 3, "blocks": 4}
BY_BATCH, BY_HEAD = 1, 2


def fields(kind, names):
    return [(name, kind) for name in names.split()]


class Sized(ctypes.Structure):
    def __init__(self, **values):
        super().__init__(size=ctypes.sizeof(self), **values)


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        *fields(c_int32, "dtype reserved"),
        *fields(c_int64, "batch_stride token_stride head_stride dim_stride"),
    )


class HeadValues(ctypes.Structure):
    _fields_ = (("data", c_void_p), *fields(c_int64, "batch_stride head_stride"))


class Mask(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("bytes", c_size_t),
        ("kind", c_int32),
        ("flags", c_uint32),
        *fields(c_int64, "batch heads seq_q seq_kv bitmaps"),
    )


class Array(ctypes.Structure):
    _fields_ = (("data", c_void_p), *fields(c_int32, "dtype rank"), *fields(c_int64 * 4, "sizes strides"))


class Node(ctypes.Structure):
    _fields_ = (*fields(c_int32, "op dtype"), ("args", c_int32 * 4), ("index", c_int32))


class Scalar(ctypes.Union):
    _fields_ = (("integer", c_int64), ("real", c_double))


class Function(ctypes.Structure):
    _fields_ = (
        ("nodes", POINTER(Node)),
        ("scalars", POINTER(Scalar)),
        ("arrays", POINTER(Array)),
        *fields(c_int32, "node_count scalar_count array_count reserved"),
    )


class Problem(Sized):
    _fields_ = (
        ("size", c_size_t),
        *fields(c_int32, "device_type device_index target"),
        ("flags", c_uint32),
        ("engine", c_char_p),
        *fields(c_int64, "batch seq_q seq_kv heads_q heads_kv dim_qk dim_v"),
        *fields(Tensor, "q k v"),
        *fields(c_int64, "window_left window_right"),
        *fields(c_double, "scale softcap"),
        ("bias", Tensor),
        ("alibi_slopes", HeadValues),
        ("sinks", c_void_p),
        ("dropout_p", c_double),
        *fields(c_uint64, "dropout_seed dropout_offset"),
        *fields(c_void_p, "dropout_seed_device dropout_offset_device cu_seqlens_q cu_seqlens_kv seqlens_q seqlens_kv"),
        *fields(c_int64, "max_seqlen_q max_seqlen_kv"),
        ("page_table", c_void_p),
        *fields(c_int64, "page_table_stride max_pages page_count page_size"),
        *fields(HeadValues, "q_descale k_descale v_descale"),
        ("mask", Mask),
        ("score", Function),
        ("sm_margin", c_int64),
    )


class Resources(ctypes.Structure):
    _fields_ = (
        ("workspace", c_void_p),
        ("workspace_bytes", c_size_t),
        *fields(c_void_p, "stream parallel_for pool"),
        *fields(c_int32, "threads reserved"),
    )


class ForwardArgs(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("run", Resources),
        *fields(Tensor, "o lse"),
        *fields(c_void_p, "out_scale out_amax"),
        ("max_logit", Tensor),
    )


class BackwardArgs(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("run", Resources),
        *fields(Tensor, "o lse d_o d_lse dq dk dv d_bias"),
        *fields(c_void_p, "d_sinks d_alibi_slopes d_arrays"),
    )


class MergeArgs(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("run", Resources),
        *fields(c_int32, "device_type device_index"),
        *fields(c_int64, "batch seq_q heads_q dim_v"),
        *fields(Tensor, "o_a lse_a o_b lse_b o lse"),
    )


class AppendArgs(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("run", Resources),
        *fields(c_int32, "device_type device_index"),
        *fields(c_int64, "batch tokens heads_kv dim_qk dim_v"),
        *fields(Tensor, "k v k_cache v_cache"),
        ("page_table", c_void_p),
        *fields(c_int64, "page_table_stride max_pages page_count page_size"),
        *fields(c_void_p, "seqlens_kv new_seqlens_kv"),
        *fields(c_int64, "pairs positions"),
        *fields(Tensor, "cos sin"),
        ("first_positions", c_void_p),
        *fields(c_int64, "seq_q heads_q"),
        *fields(Tensor, "q rotated_q"),
        *fields(c_int32, "flags reserved"),
    )


class MaskArgs(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("run", Resources),
        *fields(c_int32, "device_type device_index"),
        ("mask", Mask),
        ("function", Function),
        *fields(Array, "seen begin end chosen"),
        *fields(c_int64, "block_rows block_keys"),
    )


class Route(Sized):
    _fields_ = (("size", c_size_t), ("engine", c_char * 32), ("variants", c_char * 1024), ("text", c_char * 4096))


class DeviceInfo(Sized):
    _fields_ = (("size", c_size_t), *fields(c_int32, "target multiprocessors"), ("name", c_char * 128))


class RegardError(Exception):
    def __init__(self, status, message):
        super().__init__(f"status {status}: {message}")
        self.status = status


def pass_of(args):
    return "forward" if isinstance(args, ForwardArgs) else "backward"


class Library:
    """A loaded libregard. The type of `args` selects the forward's or the backward's function."""

    def __init__(self, handle=None):
        self.c = handle or ctypes.CDLL(str(BUILD / "libregard.so"))
        self.c.regard_last_error.restype = c_char_p
        self.c.regard_plan_engine.restype = c_char_p
        self.c.regard_plan_destroy.restype = None
        self.c.regard_workspace_size.argtypes = (c_void_p, POINTER(Problem), POINTER(c_size_t))

    def call(self, name, *arguments):
        status = getattr(self.c, f"regard_{name}")(*arguments)
        if status != OK:
            raise RegardError(status, self.c.regard_last_error().decode())

    def explain(self, problem, args):
        """The route; its engine is empty if all decline."""
        route = Route()
        try:
            self.call(f"{pass_of(args)}_explain", byref(problem), byref(args), byref(route))
        except RegardError as error:
            if error.status != UNSUPPORTED:
                raise
        return route

    def compile_variant(self, name, target):
        self.call("compile_variant", name.encode(), target, None)

    def device_info(self):
        info = DeviceInfo()
        self.call("get_device_info", 0, byref(info))
        return info


class Plan:
    def __init__(self, library, problem, args):
        self.library, self.handle = library, c_void_p()
        library.call(f"{pass_of(args)}_plan", byref(problem), byref(args), byref(self.handle))
        self.engine = library.c.regard_plan_engine(self.handle).decode()

    def __del__(self):
        self.library.c.regard_plan_destroy(self.handle)

    def workspace_size(self, problem):
        size = c_size_t()
        self.library.call("workspace_size", self.handle, byref(problem), byref(size))
        return size.value

    def run(self, problem, args):
        self.library.call(pass_of(args), self.handle, byref(problem), byref(args))
