"""The table of arguments, the lists that must agree with it, and programs that were exported before it grew."""

import inspect
from pathlib import Path
from unittest import mock

import pytest
import torch

import regard
from regard._arguments import ARRAY_KINDS, BACKWARD, CALL, DIFFERENTIABLE, INPUTS, TENSORS, Argument
from regard._binding.call import TENSOR_NAMES, Call
from regard._binding.launch import BackwardArgs
from regard._ops.schema import Schema

RELEASED_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? sinks, Tensor? alibi_slopes, Tensor? seqlens_q, "
    "Tensor? seqlens_kv, Tensor? cu_seqlens_q, Tensor? cu_seqlens_kv, Tensor? page_table, Tensor? q_descale, "
    "Tensor? k_descale, Tensor? v_descale, Tensor? out_scale, Tensor? dropout_state, bool causal, "
    "SymInt? window_left, SymInt? window_right, str align, float? scale, float? softcap, float dropout_p, "
    "SymInt? max_seqlen_q, SymInt? max_seqlen_kv, ScalarType? out_dtype, bool? deterministic, bool batch_invariant, "
    "str? engine"
)
RELEASED = {
    "attention": RELEASED_INPUTS,
    "attention_into": f"{RELEASED_INPUTS}, Tensor(a!)? out, Tensor(b!)? out_amax",
    "attention_backward": (
        f"{RELEASED_INPUTS}, bool want_d_bias, bool want_d_sinks, Tensor o, Tensor lse, Tensor d_o, Tensor? d_lse"
    ),
}


@pytest.mark.parametrize(("fields", "table"), [(Call, CALL), (BackwardArgs, BACKWARD)], ids=["call", "backward"])
def test_the_named_tuples_are_the_table(fields, table):
    assert fields._fields == tuple(row.name for row in table)
    assert fields._field_defaults == {row.name: row.default for row in table if row.initial}


def test_the_kinds_keep_their_order():
    kinds = [row.kind for row in CALL]
    assert kinds[:TENSORS] == ["differentiable"] * DIFFERENTIABLE + ["read"] * (TENSORS - DIFFERENTIABLE)
    assert not set(kinds[TENSORS:INPUTS]) & set(ARRAY_KINDS)
    assert kinds[TENSORS] == "flag" and CALL[TENSORS].name == "causal"  # C's FIRST_OPTION
    assert tuple(row.name for row in CALL if row.kind in ARRAY_KINDS) == TENSOR_NAMES


def test_attention_passes_each_keyword_in_its_place():
    parameters = inspect.signature(regard.attention).parameters
    shared = [row for row in CALL if row.name in parameters]
    assert all(parameters[row.name].default == row.default for row in shared if row.initial)
    given = {row.name: row.name for row in shared}
    with (
        mock.patch("regard._ops.attention.try_forward", lambda *fields: fields),
        mock.patch("regard._ops.attention.mask_fields", lambda mask: (mask, "mask_shape")),
    ):
        fields = regard.attention(**given, window=("window_left", "window_right"))
    assert fields == tuple(None if row.name == "dropout_state" else row.name for row in CALL)


@pytest.mark.parametrize("name", RELEASED)
def test_an_operator_starts_as_it_was_released(name):
    schema = getattr(torch.ops.regard, name).default._schema
    assert str(schema).startswith(f"regard::{name}({RELEASED[name]}")
    assert all(argument.has_default_value() for argument in schema.arguments[RELEASED[name].count(",") + 1 :])


def test_later_arguments_go_to_the_end_in_the_order_of_their_arrival():
    table = [
        Argument("q", "differentiable", None, 0),
        Argument("newest", "read", "None", 2),
        Argument("newer", "flag", "False", 1),
        Argument("out", "written", "None", 0),
    ]
    schema = Schema(table, results=2)
    assert schema.text == "(Tensor q, Tensor(a!)? out, bool newer=False, Tensor? newest=None) -> (Tensor, Tensor)"
    assert schema.pack("abcd") == tuple("adcb")
    assert schema.unpack(tuple("adcb")) == tuple("abcd")
    assert schema.unpack(tuple("ad")) == ("a", None, False, "d")


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_a_program_of_the_release_loads_and_gives_its_results():
    """released/export_program.py says how it was made."""
    program = torch.export.load(Path(__file__).with_name("released") / "program.pt2")
    held = {str(node.target) for node in program.graph.nodes if str(node.target).startswith("regard.")}
    assert held == {f"regard.{name}.default" for name in (*RELEASED, "merge")}
    # Another processor takes another path of the CPU engine, which rounds differently.
    torch.testing.assert_close(program.module()(torch.tensor(1.5)), program.state_dict["expected"])
