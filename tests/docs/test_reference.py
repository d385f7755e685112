"""The Python reference has every public name, with its true signature and options."""

import dataclasses
import importlib.resources
import inspect
import re

import pytest

import regard
from tests.docs.pages import read

PAGE = read("docs/reference/python.md")
FLAT = " ".join(PAGE.split())
MODULES = (
    "regard",
    "regard.distributed",
    "regard.flash_attn",
    "regard.flex",
    "regard.jax",
    "regard.transformers",
    "regard.vllm",
)
WITH_A_TABLE = ("regard.attention", "regard.jax.attention")


def public(module):
    return pytest.importorskip(module) if module == "regard.jax" else importlib.import_module(module)


def parameters(function):
    """As the page writes them: with no annotations, and no `self`."""
    own = [x.replace(annotation=x.empty) for x in inspect.signature(function).parameters.values() if x.name != "self"]
    return str(inspect.Signature(own))[1:-1]


def options(header):
    """The names in the first column of the table with that header."""
    table = PAGE[PAGE.index(header) :].split("\n\n")[0]
    return [name for row in table.splitlines() for name in re.findall(r"`(\w+)`", row.split("|")[1])]


def keywords(function):
    return set(list(inspect.signature(function).parameters)[3:])


def test_these_are_all_the_public_modules():
    folders = [path.parent.name for path in importlib.resources.files(regard).glob("[!_]*/__init__.py")]
    assert {"regard", *(f"regard.{name}" for name in folders)} == set(MODULES)
    assert all(f"\n## `{module}`\n" in PAGE for module in MODULES)


@pytest.mark.parametrize("module", MODULES)
def test_every_function_has_its_signature(module):
    shared = re.search(r"The first six go on with `(.*?)`", FLAT)[1]
    for name in set(public(module).__all__) - {"Mask", "Route"}:
        if getattr(public(module), name).__module__.startswith("torch."):  # torch's own, passed on
            assert f"`{name}`" in FLAT
            continue
        whole, true = f"{module}.{name}", parameters(getattr(public(module), name))
        if whole in WITH_A_TABLE:
            true = "q, k, v, **options"
        elif shared in true:
            true = true.replace(shared, "...").removesuffix(", block_table=None")
        assert f"{whole}({true})" in FLAT


@pytest.mark.parametrize("module", ["regard", "regard.jax"])
def test_a_mask_has_every_member(module):
    for name, member in inspect.getmembers(public(module).Mask):
        if name.startswith("from_"):
            assert f"{module}.Mask.{name}({parameters(member)})" in FLAT
        elif not name.startswith("_"):
            assert (f"`mask.{name}({parameters(member)})`" if callable(member) else f"`mask.{name}`") in FLAT


def test_a_route_has_every_field():
    for field in dataclasses.fields(regard.Route):
        assert field.name.startswith("_") or f"`route.{field.name}`" in FLAT


def test_the_table_has_every_option():
    assert sorted(options("| Option | Default |")) == sorted(keywords(regard.attention))


def test_the_table_has_every_option_that_only_one_of_torch_and_jax_has():
    assert keywords(regard.attention) ^ keywords(public("regard.jax").attention) <= set(
        options("| Option | Difference |")
    )
