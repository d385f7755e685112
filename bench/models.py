"""Times a training step and an inference of BERT, T5, ViT and Swin from transformers, with and without the switch.

The models run eagerly and the clock is the wall's, so the host's time counts. The weights are random.
"""

import argparse
import random
import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

import torch
import transformers
from torch import Tensor

import regard
from bench.arguments import positive
from bench.cpu import DTYPES
from bench.host import synchronize
from bench.patterns import padding

Inputs = dict[str, Tensor]

TOLERANCE = 0.03  # of the logits' difference, by norm; bf16 drifts over the layers
WARM_UP_ROUNDS = 1
IMAGE_SIDE = 224
CLASSES = 2  # of a default configuration


def _text(sizes: argparse.Namespace) -> Inputs:
    ids = torch.randint(sizes.vocabulary, (sizes.batch, sizes.tokens))
    return {"input_ids": ids, "attention_mask": padding(sizes.tokens, sizes.batch, str(ids.device))[:, 0, 0].long()}


def _images(sizes: argparse.Namespace) -> Inputs:
    pixels = torch.randn(sizes.batch, 3, IMAGE_SIDE, IMAGE_SIDE)
    return {"pixel_values": pixels, "labels": torch.randint(CLASSES, (sizes.batch,))}


def bert(sizes: argparse.Namespace) -> tuple[Any, Inputs]:
    config = transformers.BertConfig(
        vocab_size=sizes.vocabulary, num_hidden_layers=sizes.layers, max_position_embeddings=sizes.tokens
    )
    inputs = _text(sizes) | {"labels": torch.randint(CLASSES, (sizes.batch,))}
    return transformers.AutoModelForSequenceClassification.from_config(config, attn_implementation="sdpa"), inputs


def t5(sizes: argparse.Namespace) -> tuple[Any, Inputs]:
    config = transformers.T5Config(
        vocab_size=sizes.vocabulary, d_model=768, d_ff=3072, num_heads=12, num_layers=sizes.layers
    )
    config.decoder_start_token_id = 0
    labels = torch.randint(sizes.vocabulary, (sizes.batch, max(sizes.tokens // 4, 1)))
    inputs = _text(sizes) | {"labels": labels}
    return transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation="sdpa"), inputs


def vit(sizes: argparse.Namespace) -> tuple[Any, Inputs]:
    config = transformers.ViTConfig(num_hidden_layers=sizes.layers)
    return transformers.AutoModelForImageClassification.from_config(config, attn_implementation="sdpa"), _images(sizes)


def swin(sizes: argparse.Namespace) -> tuple[Any, Inputs]:
    config = transformers.SwinConfig(depths=[-(-sizes.layers * depth // 12) for depth in (2, 2, 6, 2)])
    return transformers.AutoModelForImageClassification.from_config(config, attn_implementation="sdpa"), _images(sizes)


MODELS = {"bert": bert, "t5": t5, "vit": vit, "swin": swin}  # with 12 layers, the first three are base and Swin tiny


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.models", description=__doc__)
    parser.add_argument("--models", choices=MODELS, nargs="+", default=list(MODELS))
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    for name, default in {"batch": 32, "tokens": 512, "layers": 12, "vocabulary": 32000, "rounds": 10}.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"default: {default}")
    return parser.parse_args(argv)


def seconds_of(work: Callable[[], object], device: str, rounds: int) -> tuple[float, float]:
    """With the switch, and without. Turning it on or off is not timed, nor is the first run after that."""
    shuffler = random.Random(0)
    times: dict[bool, list[float]] = {True: [], False: []}
    for _ in range(WARM_UP_ROUNDS + rounds):
        for switched in shuffler.sample(list(times), 2):
            with regard.use_in_torch(switched):
                work()
                synchronize(device)
                start = time.perf_counter()
                work()
                synchronize(device)
                times[switched].append(time.perf_counter() - start)
    return median(times[True][WARM_UP_ROUNDS:]), median(times[False][WARM_UP_ROUNDS:])


def time_model(name: str, options: argparse.Namespace, device: str) -> dict[str, tuple[float, float]]:
    torch.manual_seed(0)
    with torch.device(device):
        model, inputs = MODELS[name](options)
    dtype = DTYPES[options.dtype]
    inputs = {key: x.to(dtype) if x.is_floating_point() else x for key, x in inputs.items()}
    optimizer = torch.optim.AdamW(model.to(dtype).parameters(), lr=1e-5, fused=True)

    @torch.no_grad()
    def infer() -> Any:
        return model(**inputs).logits

    def step() -> None:
        model(**inputs).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    model.eval()
    with regard.use_in_torch():
        ours = infer().float()
    theirs = infer().float()
    if not (error := float((ours - theirs).norm() / theirs.norm())) <= TOLERANCE:
        raise SystemExit(f"{name}: the logits with and without Regard differ by {error:.2g}")
    seconds = {"inference": seconds_of(infer, device, options.rounds)}
    model.train()
    return seconds | {"training step": seconds_of(step, device, options.rounds)}


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_arguments(argv)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}; {vars(options)}")
    print(f"{'':22}{'Regard, ms':>12}{'torch, ms':>12}{'lead':>7}")
    for name in options.models:
        for work, (ours, theirs) in time_model(name, options, device).items():
            print(f"{f'{name} {work}':22}{ours * 1e3:12.2f}{theirs * 1e3:12.2f}{theirs / ours:7.2f}", flush=True)


if __name__ == "__main__":
    main()
