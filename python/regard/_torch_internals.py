"""Every private name of torch that Regard uses. Any release may rename one, which must not break `import regard`.

A missing name gives way to public calls with the same results. Where there are none, the feature that needs it raises
RuntimeError. Paths are those of `pkgutil.resolve_name`: a module, a colon, and attributes.
"""

import importlib
import pkgutil
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad


def _error(path: str, feature: str) -> RuntimeError:
    name = path.replace(":", ".")
    return RuntimeError(f"{feature} needs {name}, a private name that torch {torch.__version__} does not have")


class _Missing:
    """Takes the place of a name that has no public substitute, and raises when it is used."""

    def __init__(self, path: str, feature: str) -> None:
        self._path, self._feature = path, feature

    def __call__(self, *_: Any) -> NoReturn:
        raise _error(self._path, self._feature)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # as when a tool inspects a module's globals
            raise AttributeError(name)
        self()


def _find(path: str, substitute: Any) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return substitute


def _need(path: str, feature: str) -> Any:
    return _find(path, _Missing(path, feature))


def _is_missing(found: Any) -> bool:
    return isinstance(found, _Missing)


def _require(*found: Any) -> None:
    for missing in filter(_is_missing, found):
        missing()


_SWITCH = "regard.use_in_torch"
_TRANSFORMS = "regard.attention under torch.func"


# Whether a call may skip the dispatcher. Where torch cannot be asked it may not: the operators are always right.


def _perhaps(*_: Any) -> bool:
    return True


are_transforms_active = _need("torch._C:_are_functorch_transforms_active", _SWITCH)
TRACER_PROBES = (
    _find("torch._C:_len_torch_dispatch_stack", _perhaps),
    _perhaps if _is_missing(are_transforms_active) else are_transforms_active,
    _find("torch._C:_is_tracing", torch.jit.is_tracing),
)
has_function_mode = _find("torch._C:_is_torch_function_mode_enabled", _perhaps)
has_pre_dispatch_mode = _find("torch._ops:_len_torch_dispatch_stack_pre_dispatch", _perhaps)
is_legacy_batched = _find("torch._C:_functorch.is_legacy_batchedtensor", _perhaps)
_saving_hooks = _find("torch._C:_autograd._top_saved_tensors_default_hooks", _perhaps)


def may_have_saving_hooks() -> bool:
    return bool(_saving_hooks(True))


# The level changes, so it is read at each call, here and by the C extension.
_has_level = _find("torch.autograd.forward_ad:_current_level", None) is not None
dual_levels: Any = forward_ad if _has_level else SimpleNamespace(_current_level=0)


def may_have_tangents() -> bool:
    return bool(dual_levels._current_level >= 0)


# Memory. The allocators are those of torch.compile's generated code. They take half the time of torch.empty, and under
# torch.use_deterministic_algorithms they do not first fill memory that a kernel is about to overwrite.


def _public_allocator(device: str) -> Any:
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


empty_cpu = _find("torch._C:_dynamo.guards._empty_strided_cpu", _public_allocator("cpu"))
empty_current_gpu = _find("torch._C:_dynamo.guards._empty_strided_cuda", _public_allocator("cuda"))
current_gpu = _find("torch._C:_cuda_getDevice", torch.cuda.current_device)


def _has_no_memory(x: Tensor) -> bool:
    return x.data_ptr() == 0


is_zero_tensor = _find("torch:Tensor._is_zerotensor", _has_no_memory)


_version = _find("torch:Tensor._version", None)


def version_of(x: Tensor) -> int:
    """How often it was changed in place, or 0 if that is not known."""
    return 0 if _version is None or x.is_inference() else int(_version.__get__(x))


# torch.func

TransformType = _need("torch._C:_functorch.TransformType", _TRANSFORMS)
_interpreter_stack = _need("torch._C:_functorch.get_interpreter_stack", _TRANSFORMS)


def transform_stack() -> Any:
    """The transforms that are at work, or None. Outside them, a call does not depend on their names."""
    if _is_missing(_interpreter_stack) and (_is_missing(are_transforms_active) or not are_transforms_active()):
        return None
    return _interpreter_stack()


# Tracing


def constant_while_compiling(function: Callable[[], bool]) -> Callable[[], bool]:
    """torch.compiler.assume_constant_result, whose imports take a second. Under another name the graph would break."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


is_fake = _need("torch._subclasses.fake_tensor:is_fake", "FlopCounterMode's count of a packed or paged call")
assert_async = _need("torch:_assert_async", "a graph of a model on regard.transformers")
tree_map_only = _need("torch.utils._pytree:tree_map_only", "a model that computes with a mask of regard.transformers")

# Without these, torch.export refuses a regard.Mask among a program's inputs, in its own words.
register_pytree_node = _find("torch.utils._pytree:register_pytree_node", lambda *_, **__: None)
attribute_key = _find("torch.utils._pytree:GetAttrKey", str)


def hint_and_expression(number: torch.SymInt) -> tuple[int | None, Any]:
    """The value that tracing has seen, or else a sympy expression."""
    try:
        hint = number.node.hint
        return hint, number.node.expr if hint is None else None
    except AttributeError as error:
        raise _error(f"torch:SymInt.node.{error.name}", "tracing regard.attention with dynamic shapes") from error


def compiles_one_graph() -> bool:
    """For while dynamo traces, which is too slow to import earlier."""
    path, feature = "torch._dynamo.symbolic_convert:InstructionTranslator", "compiling a model on regard.transformers"
    tracer = _need(f"{path}.current_tx", feature)()
    if not hasattr(tracer, "one_graph"):
        raise _error(f"{path}.one_graph", feature)
    return bool(tracer.one_graph)


def call_with_side_effects(function: Any, *args: Any) -> Any:
    """Only while torch.compile traces. Within a checkpoint it takes even entering a function mode for a side effect."""
    allow = getattr(torch._dynamo.utils, "_disable_side_effect_safety_checks_for_current_subtracer", None)
    return function(*args) if allow is None else allow(function, *args)


# regard.use_in_torch

FakeTensor = _need("torch._subclasses.fake_tensor:FakeTensor", _SWITCH)
FunctionalTensor = _need("torch._subclasses.functional_tensor:FunctionalTensor", _SWITCH)
destroy_library = _need("torch.library:Library._destroy", _SWITCH)
context_decorator = _need("torch.utils._contextlib:context_decorator", f"{_SWITCH} as a decorator")
current_autograd_node = _need("torch._C:_current_autograd_node", f"dropout under {_SWITCH}")

# These two are only compared: the class of a reentrant checkpoint's node, and where the other kind recomputes.
CHECKPOINT_NODE, CHECKPOINT_UNPACKER = "CheckpointFunctionBackward", "unpack_hook"


def attention_operators() -> tuple[Any, Any]:
    """torch's dense and varlen operators. Raises unless they can be overridden, and be given back later."""
    importlib.import_module("torch.nn.attention.varlen")  # defines its operator
    varlen = _need("torch:ops.torch_attn._varlen_attn", _SWITCH)
    dense = "torch:ops.aten.scaled_dot_product_attention.default"
    members = _need(f"{dense}._schema", _SWITCH), _need(f"{dense}._dispatch_cache", _SWITCH)
    _require(varlen, *members, are_transforms_active, FakeTensor, FunctionalTensor, destroy_library)
    return pkgutil.resolve_name(dense), varlen.default


def argument_defaults(operator: Any) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in operator._schema.arguments}


def forget_kernels(operator: Any) -> None:
    """Tracing remembers which kernel each dispatch key led to."""
    operator._dispatch_cache.clear()


# Mask.update. Without these only a reentrant checkpoint misses an update, as it does a change to any other tensor.

next_node_number = _find("torch.autograd:_get_sequence_nr", lambda: 0)


def running_node_number() -> int | None:
    """Of the node whose backward is running. Autograd numbers its nodes in the order of the forward."""
    node = None if _is_missing(current_autograd_node) else current_autograd_node()
    return None if node is None or not hasattr(node, "_sequence_nr") else int(node._sequence_nr())
