"""Runs each family of transformers that can be built small on Regard, beside eager attention and sdpa, on the CPU."""

import argparse
import collections
import contextlib
import importlib
import multiprocessing.connection
import os
import resource
import signal
import sys
import warnings
from unittest import mock

os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs name a checkpoint

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES, model_type_to_module_name

import regard.transformers
from tests.integrations import small_models
from tests.integrations.support import calls_from

SECONDS, BYTES, TOLERANCE = 240, 12 << 30, 1e-3
HEADS = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "CAUSAL_LM")


def model_classes(family):
    """The one that generates, if there is one, and then the others with this config."""
    config_class = transformers.CONFIG_MAPPING[family]
    module = importlib.import_module(config_class.__module__.replace(".configuration_", ".modeling_"))
    tables = [getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in HEADS]
    usual = [table.get(family) for table in (*tables, modeling_auto.MODEL_MAPPING_NAMES)]
    found = [x for x in vars(module).values() if isinstance(x, type) and issubclass(x, transformers.PreTrainedModel)]
    found = [x for x in found if x.config_class is config_class and x.forward is not torch.nn.Module.forward]
    return sorted(found, key=lambda x: usual.index(x.__name__) if x.__name__ in usual else len(usual))[:3]


def tensors(output):
    if isinstance(output, torch.Tensor):
        return [output] if output.is_floating_point() and output.numel() else []
    if isinstance(output, dict):  # Regard gives no attention weights
        return tensors([x for name, x in output.items() if not str(name).endswith("attentions")])
    return [x for part in output for x in tensors(part)] if isinstance(output, (tuple, list)) else []


def run(model, inputs, cache=None):
    """The model's results, without those at padding. With a `cache`, the logits of four steps along given tokens."""
    torch.manual_seed(1)
    inputs = {name: x.clone() for name, x in inputs.items()}
    if cache:
        inputs.pop("decoder_input_ids", None)
        steps = {"max_new_tokens": 4, "do_sample": False, "prefix_allowed_tokens_fn": lambda _, ids: [len(ids) % 9 + 9]}
        steps |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
        return list(model.generate(**inputs, **steps, cache_implementation=cache).logits)
    real = inputs.get("attention_mask", torch.ones(0)).bool()
    with_class_token = torch.nn.functional.pad(real, (0, 1), value=True)
    masks = {real.shape: real, with_class_token.shape: with_class_token}
    return [x[masks.get(x.shape[:2], ...)] if x.ndim > 1 else x for x in tensors(model(**inputs))]


def distance(ours, theirs):
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return torch.inf
    errors = [
        (a - b).where(a != b, 0).abs().max() / b.nan_to_num(0, 0, 0).abs().max().clamp(min=1e-30)
        for a, b in zip(ours, theirs, strict=True)
    ]
    return torch.stack(errors).nan_to_num(torch.inf).max().item()


def describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:140]}"


def working_model(family):
    failure = LookupError("no model class, or no guess at its inputs")
    for model_class in model_classes(family):
        for make_config in small_models.configs(model_class.config_class):
            try:
                eager = small_models.with_telling_weights(model_class, make_config)
                guesses = list(small_models.first_inputs(eager))
            except Exception as error:
                failure = failure if isinstance(error, MemoryError) and type(failure) is not LookupError else error
                continue
            if not guesses:
                break
            for inputs in guesses:
                try:
                    if distance(run(eager, inputs), run(eager, inputs)) == 0:
                        return eager, make_config, inputs
                except Exception as error:
                    failure = error
    raise failure


def twin(eager, make_config, attention):
    torch.manual_seed(0)
    model = small_models.build(type(eager), make_config(), attention)
    model.load_state_dict(eager.state_dict(), assign=True)
    for name, buffer in eager.named_buffers():
        model.get_buffer(name).data = buffer.clone()
    return model


def results(models, inputs, cache):
    """Those of the models that take these inputs."""
    for model in models:
        with contextlib.suppress(Exception):
            result = run(model, inputs, cache)
            if not any(x.isnan().any() for x in result):
                yield result


def with_a_fault(*tensors, **options):
    return regard.attention(*tensors, **options | {"scale": 0.7 * (options["scale"] or tensors[0].shape[-1] ** -0.5)})


def judge(family):
    """Returns the verdict and its detail."""
    torch.manual_seed(0)
    try:
        eager, make_config, inputs = working_model(family)
    except Exception as error:
        return "not built", describe(error)
    references = [eager]
    with contextlib.suppress(ValueError, KeyError):
        references.append(twin(eager, make_config, None))  # the default: sdpa in each part that has it
    try:
        ours = twin(eager, make_config, "regard")
    except Exception as error:
        return "raises", describe(error)

    cases = [(name, batch, None) for name, batch in small_models.batches(eager, inputs)]
    if eager.can_generate():
        prompts = [(name, batch) for name, batch, _ in cases if name in ("plain", "left padding", "token types")]
        cases += [
            (f"{name}, {cache} cache", batch, cache) for name, batch in prompts for cache in ("dynamic", "static")
        ]
    wrong, raised, compared = [], [], 0
    with calls_from("transformers") as calls:
        for name, batch, cache in cases:
            if not (expected := list(results(references, batch, cache))):
                continue
            try:
                result = run(ours, batch, cache)
            except Exception as error:
                raised.append(f"{name}: {describe(error)}")
                continue
            compared += 1
            if (off := min(distance(result, x) for x in expected)) > TOLERANCE:
                wrong.append(f"{name} by {off:.1e}")
    if wrong or raised:
        return "differs" if wrong else "raises", "; ".join(wrong + raised[:1])
    if not calls:
        return "matches without Regard", f"{compared} cases"
    sound = run(ours, inputs)
    with mock.patch("regard.transformers.attention", with_a_fault):
        tells = distance(run(ours, inputs), sound) > TOLERANCE
    return "matches" if tells else "hides a planted fault", f"{compared} cases"


def first_k(x, k, dim=-1, **_):
    values = x.narrow(dim, 0, k)
    indices = torch.ones_like(values, dtype=torch.long).cumsum(dim) - 1
    return torch.return_types.topk((values.clone(), indices))


def judge_despite_ties(family):
    """Random detectors rank thousands of nearly equal boxes, so that a rounding reorders their results."""
    verdict = judge(family)
    if verdict[0] != "differs":
        return verdict
    with mock.patch("torch.topk", first_k):
        second, detail = judge(family)
    return (f"{second} with a fixed top-k", detail) if second in ("matches", "hides a planted fault") else verdict


def judge_and_send(family, pipe):
    signal.alarm(SECONDS)
    resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
    with torch.no_grad():
        pipe.send(judge_despite_ties(family))


def judge_in_processes(families, jobs):
    """Yields each family with its verdict and detail, as its process ends."""
    context, waiting, running = multiprocessing.get_context("fork"), collections.deque(families), {}
    while waiting or running:
        while waiting and len(running) < jobs:
            family, (receiver, sender) = waiting.popleft(), context.Pipe(duplex=False)
            process = context.Process(target=judge_and_send, args=(family, sender))
            process.start()
            running[process.sentinel] = family, process, receiver, sender  # with no sender left, poll() would be true
        for sentinel in multiprocessing.connection.wait(running):
            family, process, receiver, _ = running.pop(sentinel)
            process.join()
            yield family, *(receiver.recv() if receiver.poll() else ("did not end", f"exit status {process.exitcode}"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="model types; all by default")
    parser.add_argument("--jobs", type=int, default=1, help="how many families run at once, each on one core")
    arguments = parser.parse_args()
    if arguments.jobs < 1:
        parser.error(f"--jobs is {arguments.jobs}, but it must be at least 1")
    families = arguments.families or sorted(CONFIG_MAPPING_NAMES, key=model_type_to_module_name)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    counts = collections.Counter()
    for family, verdict, detail in judge_in_processes(families, arguments.jobs):
        counts[verdict] += 1
        print(family, verdict, detail, sep="\t", flush=True)
    print(*(f"{count} {verdict}" for verdict, count in counts.most_common()), sep=", ")
    return bool(counts["differs"])


if __name__ == "__main__":
    sys.exit(main())
