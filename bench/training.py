"""Times a training step of a sliding-window transformers model on Regard, sdpa and flex_attention."""

import argparse
import importlib
import random
import time
from collections.abc import Callable
from statistics import median

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, MistralConfig

from bench.arguments import positive
from bench.host import synchronize
from bench.measure import outcome_of

IMPLEMENTATIONS = ("regard", "sdpa", "flex_attention")
HEAD_DIM = 128
WARM_UP_STEPS = 2
LOSS_TOLERANCE = 0.01  # between implementations, relative, before any update


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.training", description=__doc__)
    sizes = {"tokens": 8192, "window": 1024, "layers": 4, "heads": 16, "vocabulary": 32000, "rounds": 10}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"default: {default}")
    return parser.parse_args()


def make_step(implementation: str, arguments: argparse.Namespace, device: str) -> Callable[[], float]:
    """Returns a forward, backward and AdamW update that gives its loss. The weights and tokens are always the same."""
    heads = arguments.heads
    config = MistralConfig(
        vocab_size=arguments.vocabulary,
        hidden_size=heads * HEAD_DIM,
        intermediate_size=heads * HEAD_DIM * 7 // 2,
        num_hidden_layers=arguments.layers,
        num_attention_heads=heads,
        num_key_value_heads=heads if heads % 4 else heads // 4,
        sliding_window=arguments.window,
        max_position_embeddings=arguments.tokens,
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, attn_implementation=implementation, dtype=torch.bfloat16)
        tokens = torch.randint(arguments.vocabulary, (1, arguments.tokens))
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True)

    def step() -> float:
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.detach())

    return step


def timed(step: Callable[[], float], device: str) -> tuple[float, float]:
    """Wall-clock milliseconds, and the loss."""
    synchronize(device)
    start = time.perf_counter()
    loss = step()
    synchronize(device)
    return (time.perf_counter() - start) * 1e3, loss


def main() -> None:
    arguments = parse_arguments()
    importlib.import_module("regard.transformers")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    steps, history = {}, {}
    for name in tqdm(IMPLEMENTATIONS, desc="compiling", leave=False, disable=None):
        try:
            step = make_step(name, arguments, device)
            history[name] = [timed(step, device) for _ in range(WARM_UP_STEPS)]
            steps[name] = step
        except Exception as error:
            outcome = outcome_of(error)
            tqdm.write(f"{name} {outcome.status}: {outcome.note}")
    shuffler = random.Random(0)
    for _ in tqdm(range(arguments.rounds), desc="timing", leave=False, disable=None):
        for name in shuffler.sample(list(steps), len(steps)):
            history[name].append(timed(steps[name], device))

    print(f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}; Mistral in bf16, {vars(arguments)}")
    print(f"{'':16}{'step, ms':>10}{'first step, s':>15}{'first loss':>12}{'last loss':>11}")
    for name, (first, *later) in history.items():
        ms = median(ms for ms, _ in later[WARM_UP_STEPS - 1 :])
        print(f"{name:16}{ms:10.1f}{first[0] / 1e3:15.1f}{first[1]:12.4f}{later[-1][1]:11.4f}")
    losses = [runs[0][1] for runs in history.values()]
    if "regard" not in history or not all(abs(loss / losses[0] - 1) <= LOSS_TOLERANCE for loss in losses):
        raise SystemExit("Regard failed, or the first losses disagree")


if __name__ == "__main__":
    main()
