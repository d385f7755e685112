"""regard.use_in_torch: sends torch's own attention calls to Regard.

The switch registers kernels with torch's dispatcher, above the point where torch chooses among its backends. So it
reaches every caller, whatever was imported first: other threads, torch.nn's layers, and torch.compile's tracing.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ParamSpec, TypeVar

import torch
import torch.compiler.config
from torch import Tensor

from regard import _torch_internals as internals
from regard._binding.call import make_call
from regard._binding.layout import empty_outputs
from regard._ops.attention import attention
from regard._ops.engine_checks import is_present, kind_of, require_engines
from regard._sdpa.checkpoint_dropout import note_dropout
from regard._sdpa.short_way import try_attention
from regard._sdpa.translation import attend_any_size, restore, translate

# Inference mode skips the autograd keys.
_DISPATCH_KEYS = ("AutogradCPU", "AutogradCUDA", "CPU", "CUDA")
_TRACED_TYPES = (internals.FakeTensor, internals.FunctionalTensor)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter, *_TRACED_TYPES)
_CACHE_TAG = "+regard"
_DROPOUT_P = 4  # its place among the arguments

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_lock = threading.Lock()
_libraries: list[torch.library.Library] = []  # empty while the switch is off
_thread = threading.local()  # .in_torch: torch's own kernel is running, and may pass a lower dispatch key
_warned: set[tuple[Any, ...]] = set()


class _BadValues(Exception):
    """Carries a ValueError about lengths, offsets or page ids past the turn to torch, whose kernels would not see it.

    On a GPU they may be those of an earlier call, and the error comes only once.
    """


@contextmanager
def in_torch() -> Iterator[None]:
    """Keeps the switch from this thread's calls."""
    before, _thread.in_torch = getattr(_thread, "in_torch", False), True
    try:
        yield
    finally:
        _thread.in_torch = before


def _attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """Refuses at once what a backward or a compiled graph would refuse, since by then it is too late for torch."""
    tensors = (q, k, v, options.get("bias"))
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
        require_engines(q, k, v, options, backward=True)
    elif type(q) in _TRACED_TYPES and is_present(q.device):
        require_engines(q, k, v, options, backward=False)
    try:
        return attention(q, k, v, **options)
    except ValueError as error:
        empty_outputs(make_call(q, k, v, **options))  # raises it again, unless it is about a tensor's values
        raise _BadValues(error) from None


def _dense(arguments: dict[str, Any]) -> Tensor:
    ((q, k, v), options), leading = translate(**arguments)
    o = attend_any_size(_attend, q, k, v, options)
    if options["dropout_p"] and type(q) not in _TRACED_TYPES:  # a graph keeps the setting that it was traced under
        note_dropout()
    return restore(o, leading)


def _short_way(args: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor | None:
    """The dispatcher has applied autocast, and leaves out the last arguments if they have their defaults."""
    o = try_attention(*args, **keywords)
    if o is not None and len(args) > _DROPOUT_P and args[_DROPOUT_P]:
        note_dropout()
    return o


def _varlen(arguments: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    """The operator gains arguments with each version of torch, so they are taken by name."""
    rest = dict(arguments)
    q, k, v = rest.pop("query"), rest.pop("key"), rest.pop("value")
    options = {
        "cu_seqlens_q": rest.pop("cu_seq_q"),
        "cu_seqlens_kv": rest.pop("cu_seq_k"),
        "max_seqlen_q": rest.pop("max_q"),
        "max_seqlen_kv": rest.pop("max_k"),
        "causal": rest.pop("is_causal", False),
        "scale": rest.pop("scale", None),
        "window": tuple(None if bound < 0 else bound for bound in rest.pop("window_size", None) or (-1, -1)),
        "seqlens_kv": rest.pop("seqused_k", None),
        "page_table": rest.pop("block_table", None),
    }
    if options["page_table"] is not None:
        options["cu_seqlens_kv"] = None
    for name, value in rest.items():
        if name not in ("enable_gqa", "num_splits", "backend", "return_lse") and value is not None:
            raise NotImplementedError(f"its argument {name} is not known")
    o, lse = _attend(q, k, v, return_lse=True, **options)
    if "return_lse" not in rest:  # the versions before that argument give lse no gradient
        lse = lse.detach()
    return o, lse, q.new_empty(2, dtype=torch.uint64)  # the random state of a dropout that it does not have


def _better_in_torch(query: Tensor, has_backends: bool) -> str | None:
    """Why a call stays with torch although an engine may take it."""
    if internals.are_transforms_active():
        return "it is made under a torch.func transform, which may need derivatives that Regard does not have"
    flags = torch.backends.cuda  # they govern the CPU too
    fused = flags.flash_sdp_enabled() or flags.mem_efficient_sdp_enabled() or flags.cudnn_sdp_enabled()
    if has_backends and not fused and flags.math_sdp_enabled():
        return "only the MATH backend is enabled, as for a double backward, which Regard does not have"
    if query.dtype == torch.float64:
        return "it is in float64, for which Regard has only its slow reference engine"
    return None


def _kernel(operator: Any, key: str, name: str, ours: Callable[[dict[str, Any]], Any]) -> Callable[..., Any]:
    theirs = torch.library.get_kernel(operator, key)
    defaults = internals.argument_defaults(operator)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(_thread, "in_torch", False):
            return theirs.call_boxed(keys, *args, **kwargs)
        exception = _better_in_torch(args[0], has_backends=ours is _dense)
        if ours is _dense and not exception and (o := _short_way(args, kwargs)) is not None:
            return o
        arguments = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        try:
            if exception:
                raise NotImplementedError(exception)
            for argument, x in arguments.items():
                if isinstance(x, Tensor) and type(x) not in _PLAIN_TYPES:
                    raise NotImplementedError(f"{argument} is a {type(x).__name__}, a tensor subclass")
            return ours(arguments)
        except _BadValues as carrier:
            raise carrier.args[0] from None
        except (NotImplementedError, ValueError) as error:
            reason = str(error)
        with in_torch():
            result = theirs.call_boxed(keys, *args, **kwargs)  # bad input gets torch's own error, and no warning
        tensors = [x for x in arguments.values() if isinstance(x, Tensor)]
        kind = (name, exception, kind_of(tensors), str(arguments["query"].shape[-1]))
        if kind not in _warned:
            _warned.add(kind)
            warnings.warn(f"{name} runs on torch's own kernels, since Regard declines the call: {reason}", stacklevel=2)
        return result

    return kernel


def _override(operator: Any, name: str, ours: Callable[[dict[str, Any]], Any]) -> torch.library.Library:
    # All of torch's kernels are fetched first: a registration changes what the other keys resolve to.
    kernels = {key: _kernel(operator, key, name, ours) for key in _DISPATCH_KEYS}
    library = torch.library.Library(operator.namespace, "IMPL")
    for key, kernel in kernels.items():
        library.impl(operator, kernel, key, with_keyset=True)
    return library


def _set(enabled: bool) -> bool:
    """Returns the earlier state."""
    with _lock:
        if enabled == bool(_libraries):
            return enabled
        dense, varlen = internals.attention_operators()
        if enabled:
            _libraries.append(_override(dense, "scaled_dot_product_attention", _dense))
            _libraries.append(_override(varlen, "varlen_attn", _varlen))
        while _libraries and not enabled:
            internals.destroy_library(_libraries.pop())
        for operator in (dense, varlen):
            internals.forget_kernels(operator)
        # torch.compile's disk cache is keyed on a graph that still names torch's function.
        tag = torch.compiler.config.cache_key_tag
        torch.compiler.config.cache_key_tag = tag + _CACHE_TAG if enabled else tag.removesuffix(_CACHE_TAG)
        return not enabled


class use_in_torch:  # it reads as a function, like torch.set_grad_enabled
    """Sends the process's `F.scaled_dot_product_attention` and `varlen_attn` calls to Regard, or stops doing so.

    It takes effect when called. As a context manager it restores the earlier state on exit, and as a decorator
    it holds only while the function runs. A call that no engine takes runs on torch's own kernels, as do those in
    float64, under torch.func, or with only the MATH backend enabled. The first of each kind warns with the reason.
    """

    def __init__(self, enabled: bool = True) -> None:
        if not isinstance(enabled, bool):
            raise ValueError(f"enabled is {enabled!r}, but it must be True or False")
        self._enabled = enabled
        self._was_enabled = _set(enabled)

    def __call__(self, function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        _set(self._was_enabled)
        setting = partial(use_in_torch, self._enabled)
        decorated: Callable[_Parameters, _Result] = internals.context_decorator(setting, function)
        return decorated

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        _set(self._was_enabled)
