"""Regard's declaration of XLA's binary interface, and custom calls that the package did not make."""

import subprocess

import jax
import numpy as np
import pytest

import regard.jax  # noqa: F401 (it registers the handlers)
from tests.harness.binding import ROOT

NUMBERS = {
    "XLA_FFI_API_": {"MAJOR_VERSION": "MAJOR"},
    "XLA_FFI_DataType_": {
        **{"BOOL": "PRED", "INT32": "S32", "INT64": "S64", "UINT8": "U8", "UINT32": "U32"},
        **{"F16": "F16", "F32": "F32", "F64": "F64", "BF16": "BF16", "E5M2": "F8E5M2", "E4M3": "F8E4M3FN"},
    },
    "XLA_FFI_Error_Code_": {
        "INVALID": "INVALID_ARGUMENT",
        "EXHAUSTED": "RESOURCE_EXHAUSTED",
        "UNIMPLEMENTED": "UNIMPLEMENTED",
        "INTERNAL": "INTERNAL",
    },
    "XLA_FFI_AttrType_": {"ARRAY": "ARRAY", "SCALAR": "SCALAR", "TEXT": "STRING"},
    "XLA_FFI_ExecutionStage_": {"INITIALIZE": "INITIALIZE", "EXECUTE": "EXECUTE"},
    "XLA_FFI_Extension_": {"ASKS_FOR_METADATA": "Metadata"},
    "XLA_FFI_HANDLER_TRAITS_": {"MAY_BE_CAPTURED": "COMMAND_BUFFER_COMPATIBLE"},
}

# Each member is ours, then theirs after a colon if its name differs.
HEAD = "head.size:struct_size head.extension:extension_start"
STRUCTS = {
    ("version", "Api_Version"): f"{HEAD} major:major_version minor:minor_version",
    ("metadata", "Metadata"): "version:api_version traits state_type:state_type_id",
    ("extension", "Metadata_Extension"): "kind:extension_base.type metadata",
    ("failure", "Error_Create_Args"): f"{HEAD} message code:errc",
    ("stream_query", "Stream_Get_Args"): f"{HEAD} context:ctx stream",
    ("device_query", "DeviceOrdinal_Get_Args"): f"{HEAD} context:ctx ordinal:device_ordinal",
    ("api", "Api"): (
        "make_error:XLA_FFI_Error_Create find_stream:XLA_FFI_Stream_Get find_device:XLA_FFI_DeviceOrdinal_Get"
    ),
    ("buffer", "Buffer"): "dtype data rank sizes:dims",
    ("buffers", "Args"): "count:size items:args",
    ("buffers", "Rets"): "count:size items:rets",
    ("text", "ByteSpan"): "start:ptr length:len",
    ("scalar", "Scalar"): "dtype value",
    ("array", "Array"): "dtype count:size values:data",
    ("attributes", "Attrs"): "count:size kinds:types names values:attrs",
    ("frame", "CallFrame"): f"{HEAD} api context:ctx stage operands:args results:rets attributes:attrs",
}


def claims():
    yield "RG_XLA_MINOR_VERSION <= XLA_FFI_API_MINOR"
    for prefix, names in NUMBERS.items():
        yield from (f"(int)RG_XLA_{ours} == (int){prefix}{theirs}" for ours, theirs in names.items())
    for (our_name, their_name), members in STRUCTS.items():
        ours, theirs = f"rg_xla_{our_name}", f"XLA_FFI_{their_name}"
        for names in (member.split(":") for member in members.split()):
            yield f"offsetof({ours}, {names[0]}) == offsetof({theirs}, {names[-1]})"
            yield f"sizeof((({ours} *)0)->{names[0]}) == sizeof((({theirs} *)0)->{names[-1]})"
        if their_name.endswith("_Args"):  # XLA refuses one that is shorter than its own
            yield f"sizeof({ours}) >= {theirs}_STRUCT_SIZE"


def test_the_declaration_agrees_with_the_header_of_jaxlib():
    source = '#include "jax/xla.h"\n#include "xla/ffi/api/c_api.h"\n'
    source += "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims())
    command = "cc", "-fsyntax-only", "-I", ROOT / "python/binding", "-I", jax.ffi.include_dir(), "-xc", "-"
    result = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("has the attribute novel, but regard .* knows none", {"novel": 1}),
        ("attribute scale has the wrong type", {"scale": np.float32(1)}),
        ("attribute bias has the wrong type or value", {"bias": 4}),
        (r"out has shape \(1, 2, 5\), but it must be \(1, 5, 2, 8\)", {"out": 2}),
        (r"lse has dtype uint8, but it must be float32", {"lse": 3}),
        ("attribute mask_shape has the wrong type", {"mask_shape": np.ones(5, np.int64)}),
        ("workspace", {}),
    ],
)
def test_a_custom_call_from_another_version_or_machine_is_refused(words, change):
    """As in an exported program."""
    q = jax.device_put(np.zeros((1, 5, 2, 8), np.float32), jax.devices("cpu")[0])
    results = [q, jax.ShapeDtypeStruct((1, 2, 5), np.float32), jax.ShapeDtypeStruct((16,), np.uint8)]
    attributes = {"q": 0, "k": 0, "v": 0, "out": 1, "lse": 2, "workspace": 3} | change
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"INVALID_ARGUMENT: .*{words}"):
        jax.block_until_ready(jax.ffi.ffi_call("regard_attention", results)(q, **attributes))
