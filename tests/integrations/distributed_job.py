"""What each rank runs under torchrun: every case against the formula on the whole sequence."""

import datetime
import re
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from regard import distributed
from tests.docs import pages
from tests.integrations.support import assert_accurate, formula, normal, with_gradients

CASES = [
    {},
    {"causal": True},
    {"causal": True, "window": (5, None)},
    {"causal": True, "window": (0, None), "sinks": True},
    {"causal": True, "window": (47, 9), "sinks": True, "softcap": 2.0, "scale": 0.3},
    {"window": (3, 4)},
    {"window": (25, 41), "sinks": True},
    {"window": (None, 7)},
    {"window": (20, None)},
]


def check(case, device, group=None):
    torch.manual_seed(0)
    tokens = 160 if device == "cpu" else 1000
    inputs = normal(device, (2, tokens, 4, 64), (2, tokens, 2, 64), (2, tokens, 2, 64), (4,))[: 3 + ("sinks" in case)]
    options = {name: value for name, value in case.items() if name != "sinks"}
    left, right = case.get("window", (None, None))

    def reference(q, k, v, sinks=None):
        window = left, 0 if case.get("causal") else right
        return formula(q, k, v, window, case.get("scale"), case.get("softcap"), sinks=sinks)

    def ours(q, k, v, sinks=None):
        """This rank's rows of the result, with zeros in the others."""
        rows = distributed.shard(torch.arange(tokens, device=device), 0, group=group)
        shards = (distributed.shard(x, group=group) for x in (q, k, v))
        o = distributed.attention(*shards, sinks=sinks, group=group, **options)
        assert torch.equal(distributed.unshard(o, group=group)[:, rows], o)
        return torch.zeros_like(q).index_copy(1, rows, o)

    results = [x.detach().contiguous() for x in with_gradients(ours, inputs)]
    plain = with_gradients(reference, inputs)
    exact = with_gradients(reference, [x.detach().double().requires_grad_() for x in inputs])
    for index, result in enumerate(results):
        dist.all_reduce(result, group=group)
        assert_accurate(result, plain[index], exact[index], 3 if index else 2, f"{case}, result {index}")


def check_refusals():
    x = torch.zeros(1, 4 + 2 * dist.get_rank(), 1, 8)
    with pytest.raises(ValueError, match=r"all ranks must make the same call, but rank 0 has .*\(1, 4, 1, 8\)"):
        distributed.attention(x, x, x)
    with pytest.raises(ValueError, match="q has 3 tokens"):
        distributed.attention(x[:, :3], x[:, :3], x[:, :3])
    with pytest.raises(ValueError, match="k has 2 tokens"):
        distributed.attention(x[:, :4], x[:, :2], x[:, :2])
    with pytest.raises(ValueError, match="window"):
        distributed.attention(x[:, :4], x[:, :4], x[:, :4], window=(-1, 0))
    with pytest.raises(ValueError, match="sm_margin is -2"):
        distributed.attention(x[:, :4], x[:, :4], x[:, :4], sm_margin=-2)


def check_overlap():
    """In both passes, every transfer of keys has attention between its start and the wait for it.
    Just those calls have the margin."""
    events = []

    def logged(name, function):
        def wrapper(*args, **kwargs):
            events.append(name)
            if name == "a":
                assert kwargs["sm_margin"] == (5 if events.count("(") > events.count(")") else 0), events
            return function(*args, **kwargs)

        return wrapper

    (x,) = normal("cpu", (1, 8, 1, 8))
    with (
        mock.patch.object(dist, "batch_isend_irecv", logged("(", dist.batch_isend_irecv)),
        mock.patch.object(distributed._Transfer, "wait", logged(")", distributed._Transfer.wait)),
        mock.patch.object(distributed, "_local_attention", logged("a", distributed._local_attention)),
        mock.patch.object(distributed, "attention_backward", logged("a", distributed.attention_backward)),
    ):
        o = distributed.attention(x, x, x, causal=True, sm_margin=5)
        forward = "".join(events)
        o.sum().backward()
    backward, transfers = "".join(events)[len(forward) :], dist.get_world_size() - 1
    assert re.fullmatch(rf"(\(a+\)){{{transfers}}}a+", forward), forward
    waits = [index for index, event in enumerate(backward) if event == ")"]
    starts = [index for index, event in enumerate(backward) if event == "("]
    assert len(starts) == len(waits) == 2 * transfers
    # Only the last gradients, which return after all the work, have nothing to hide behind.
    assert all("a" in backward[start:wait] for start, wait in zip(starts[:-1], waits[:-1], strict=True)), backward


def check_the_manuals_example():
    page = "docs/guide/distributed.md"
    with mock.patch.object(dist, "init_process_group"), mock.patch.object(dist, "destroy_process_group"):
        names = pages.run_python(page, code=pages.files(page)["program.py"])
    torch.testing.assert_close(
        distributed.unshard(names["o"]).float(), formula(*names["whole"].float(), (127, 0)), rtol=0, atol=0.02
    )


def main(device):
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    for case in CASES:
        check(case, device)
    if dist.get_world_size() > 1:
        check_refusals()
        check_overlap()
        check_the_manuals_example()
    if dist.get_world_size() == 4:
        groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
        check({"causal": True}, device, groups[dist.get_rank() % 2])
    print(f"rank {dist.get_rank()} passed", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
