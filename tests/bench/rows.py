"""A small row of each kind."""

from dataclasses import replace

from bench.shapes import PASSES, Shape

DENSE = Shape("test", "dense", PASSES, "bf16", 2, 4, 2, 40, 56, 16, 16, 15, 0)
PACKED = replace(DENSE, name="packed", seq_kv=40, lengths=(40, 9), window_right=3)
PAGED = replace(DENSE, name="paged", passes=("fwd",), seq_q=2, page_size=16)
CACHE = replace(PAGED, name="cache", lengths_kv=(56, 19), cache_dtype="e4m3")
MIXED = replace(PAGED, name="mixed", seq_q=20, lengths=(1, 20), lengths_kv=(56, 33))
MLA = replace(PAGED, name="mla", heads_kv=1, dim_qk=576, dim_v=512, window_left=-1)
FP8 = replace(DENSE, name="fp8", passes=("fwd",), dtype="e4m3")
SQUARE = Shape("test", "square", ("fwd", "bwd"), "bf16", 2, 4, 2, 48, 48, 16, 16)
MASKED = replace(SQUARE, name="masked", pattern="chosen_blocks", numbers=(8, 2))
PADDED = replace(SQUARE, name="padded", passes=PASSES, pattern="causal_padding", interface="sdpa")
BIASED = replace(PADDED, name="biased", pattern="learned_bias")
SCORED = replace(SQUARE, name="scored", window_right=0, pattern="relative_table", numbers=(5,))
