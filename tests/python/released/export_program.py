"""Writes program.pt2, which must keep loading. It was run once, with release 0.1.0 (commit 39ccc28) and torch 2.11:

    PYTHONPATH=BUILD_OF_THE_RELEASE/python python tests/python/released/export_program.py

The program calls each of the four operators. Its buffers are its inputs, and the results that the release computed.
"""

from pathlib import Path

import torch

import regard


class Program(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name, shape in {"q": (2, 5, 2, 4), "k": (2, 7, 1, 4), "v": (2, 7, 1, 4), "bias": (5, 7)}.items():
            self.register_buffer(name, torch.randn(shape))
        self.register_buffer("sinks", torch.randn(2))
        self.register_buffer("slopes", torch.rand(2))
        self.register_buffer("lengths", torch.tensor([7, 4], dtype=torch.int32))
        self.register_buffer("offsets", torch.tensor([0, 3, 10], dtype=torch.int32))

    def forward(self, factor):
        q, k, v = self.q * factor, self.k, self.v
        arrays = {"bias": self.bias, "sinks": self.sinks, "alibi_slopes": self.slopes, "seqlens_kv": self.lengths}
        options = {"window": (3, 1), "align": "top_left", "scale": 0.7, "softcap": 2.0, "return_lse": True}
        first = regard.attention(q, k, v, **arrays, **options)
        merged = regard.merge(*first, *regard.attention(q, v, k, causal=True, return_lse=True))

        tokens = q.flatten(0, 1)
        packing = {"cu_seqlens_q": self.offsets, "cu_seqlens_kv": self.offsets, "max_seqlen_q": 7}
        packed = regard.attention(tokens, tokens, tokens, causal=True, out=torch.empty_like(tokens), **packing)

        inputs = (q, k, v, self.bias, self.sinks, self.slopes, None, self.lengths, *[None] * 8)
        numbers = (False, 3, 1, "top_left", 0.7, 2.0, 0.0, None, None, None, True, False, None)
        gradients = torch.ops.regard.attention_backward(*inputs, *numbers, True, True, *first, q, first[1])
        return torch.cat([x.flatten() for x in (*first, *merged, packed, *gradients)])


if __name__ == "__main__":
    torch.manual_seed(0)
    module, factor = Program(), torch.tensor(1.5)
    module.register_buffer("expected", module(factor))
    program = torch.export.export(module, (factor,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the paths of the machine
    torch.export.save(program, Path(__file__).with_name("program.pt2"))
