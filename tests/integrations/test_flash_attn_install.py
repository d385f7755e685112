"""regard.flash_attn.install, in this process. test_launcher.py has it in others."""

import copy
import importlib
import importlib.metadata
import os
import sys
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import transformers
from transformers import modeling_flash_attention_utils as checks
from transformers.utils import import_utils

from regard import flash_attn as ours
from regard.flash_attn import _v3, install
from tests.integrations.models import LAYERS, assert_close, batch, build, logits_and_gradients
from tests.integrations.support import calls_from, dtype_on, on_devices


def forget_flash_attn():
    for name in [name for name in sys.modules if name.startswith("flash_attn")]:
        del sys.modules[name]
    for name, probe in vars(import_utils).items():
        if name.startswith("is_flash_attn"):
            probe.cache_clear()


@pytest.fixture(autouse=True)
def uninstall(monkeypatch):
    """Puts back all that install() changes."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    tables = (os.environ, import_utils.PACKAGE_DISTRIBUTION_MAPPING, vars(checks))
    with ExitStack() as stack:
        for table in (*tables, *checks.FLASH_ATTENTION_COMPATIBILITY_MATRIX.values()):
            stack.enter_context(mock.patch.dict(table))
        forget_flash_attn()
        yield
    forget_flash_attn()


@pytest.fixture
def folder_of_a_real_one(tmp_path):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn" / "__init__.py").write_text("is_real = True")
    (tmp_path / "flash_attn" / "ops.py").touch()
    return tmp_path


def test_the_modules_and_their_metadata():
    install(replace=True)
    finders, environment = list(sys.meta_path), dict(os.environ)
    import flash_attn

    install()
    assert (sys.meta_path, os.environ) == (finders, environment)
    for name in set(ours.__all__) - {"install"}:
        assert getattr(flash_attn, name) is getattr(flash_attn.flash_attn_interface, name) is getattr(ours, name)
    for name in ("flash_attn_interface", "flash_attn_3.flash_attn_interface"):
        assert importlib.import_module(name).flash_attn_func is _v3.flash_attn_func
    assert importlib.metadata.version("flash-attn") == flash_attn.__version__ == "2.8.3"
    assert importlib.metadata.version("flash_attn_3") == "3.0.0"
    assert not list(importlib.metadata.distributions(name="flash_attn", path=[os.path.dirname(__file__)]))


def test_a_call_through_the_module_compiles_whole():
    install(replace=True)
    import flash_attn
    import flash_attn_interface

    def both(x):
        return flash_attn.flash_attn_func(x, x, x) + flash_attn_interface.flash_attn_func(x, x, x, causal=True)

    x = torch.randn(1, 8, 2, 64)
    assert torch.equal(torch.compile(both, backend="eager", fullgraph=True)(x), both(x))


@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("import flash_attn.ops", "flash_attn.ops"),
        ("from flash_attn.layers.rotary import apply_rotary_emb", "flash_attn.layers"),
        ("from flash_attn import install", "flash_attn.install"),
        ("from flash_attn.bert_padding import torch", "flash_attn.bert_padding.torch"),
        ("from flash_attn.flash_attn_interface import _run", "flash_attn.flash_attn_interface._run"),
        ("from flash_attn_interface import flash_attn_combine", "flash_attn_interface.flash_attn_combine"),
    ],
)
def test_a_missing_name_says_so(monkeypatch, folder_of_a_real_one, statement, name):
    monkeypatch.syspath_prepend(folder_of_a_real_one)
    install(replace=True)
    with pytest.raises(ImportError, match=f"Regard .* does not provide {name}$"):
        exec(statement, {})
    module, _, attribute = name.rpartition(".")
    assert not hasattr(sys.modules[module], attribute)


def test_a_real_one_is_not_hidden_unasked(monkeypatch, folder_of_a_real_one):
    monkeypatch.syspath_prepend(folder_of_a_real_one)
    environment = dict(os.environ)
    with pytest.raises(ImportError, match=f"would hide the flash_attn at {folder_of_a_real_one}.*replace=True"):
        install()
    assert os.environ == environment
    assert importlib.import_module("flash_attn").is_real
    with pytest.raises(ImportError, match="flash_attn is already imported"):
        install(replace=True)


def test_nor_is_one_that_comes_onto_the_path_later(monkeypatch, folder_of_a_real_one):
    if any(map(importlib.util.find_spec, ("flash_attn", "flash_attn_3", "flash_attn_interface"))):
        pytest.skip("a real FlashAttention is installed")
    install()
    monkeypatch.syspath_prepend(folder_of_a_real_one)
    with pytest.raises(ImportError, match="would hide the flash_attn"):
        importlib.import_module("flash_attn")


def with_flash_attention(name, device, version):
    """As models.build, with the first model on FlashAttention."""
    model, *others = build(name, device)
    config, attention = copy.deepcopy(model.config), f"flash_attention_{version}"
    flash = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    flash.to(device, dtype_on(device)).load_state_dict(model.state_dict())
    return flash.eval(), *others


@on_devices
@pytest.mark.parametrize(("name", "version"), [("llama", 2), ("gemma2", 2), ("deepseek_v3", 2), ("gemma2", 3)])
def test_transformers_logits_and_gradients(device, name, version):
    install(replace=True)
    models = with_flash_attention(name, device, version)
    for kind in ("plain", "right", "left", "holes"):
        inputs = batch(kind, device)
        if kind == "holes" and name == "gemma2":  # transformers drops the padding, so a window reaches across it
            continue
        with calls_from(f"flash_attn._v{version}") as calls:
            results = [logits_and_gradients(model, inputs) for model in models]
        assert len(calls) == LAYERS
        for key in results[0]:
            assert_close(*(result[key] for result in results), f"{kind} {key}")


@on_devices
def test_transformers_generates(device):
    install(replace=True)
    models, path = build("mistral", device), torch.randint(1, 64, (64,)).tolist()
    models[0].set_attn_implementation("flash_attention_2")  # this way has a check of its own, on the weights' device
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options["prefix_allowed_tokens_fn"] = lambda row, tokens: [path[row + len(tokens)]]
    inputs = batch("left", device)
    with calls_from("flash_attn._v2") as calls:
        logits = [torch.stack(model.generate(**inputs, **options).logits) for model in models]
    assert len(calls) == 4 * LAYERS
    assert_close(*(x.to(dtype_on(device)) for x in logits[:2]), logits[2])


def test_transformers_own_probes_find_it_beside_a_gpu(monkeypatch):
    monkeypatch.setattr(import_utils, "is_torch_cuda_available", lambda: True)
    probes = (transformers.utils.is_flash_attn_2_available, transformers.utils.is_flash_attn_3_available)
    for probe in probes:
        probe()  # it remembers the answer
    install(replace=True)
    assert all(probe() for probe in probes)
