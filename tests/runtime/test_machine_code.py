"""Compiles kernel variants, and fails on a bad descriptor, serialised wgmma or spills.

By default it takes a covering set, under torch's NVRTC and under the newest.
REGARD_TEST_ALL_VARIANTS=1 takes every variant for every target.
"""

import functools
import os
import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from tests.runtime.machine_code import (
    Code,
    bad_descriptors,
    find_faults,
    local_accesses_in_main_loops,
    uses_local_memory,
)
from tests.runtime.programs import COMMAND, TARGETS, entries, nvrtc_file, other_nvrtc, probe, run, skip_if_nvrtc_lacks

MAX_PAIRS = 250
COMMON_TARGETS = [80, 89, 90, 100, 120]
RUNS = [("usual", target) for target in TARGETS] + [("newest", target) for target in [*COMMON_TARGETS, 107]]
RARER = {"f16", "softcap", "bias", "alibi", "dropout", "any", "mask"}  # every other hopper variant is compiled

# By default these families are compiled for one chip of each kind, within a budget of their own.
FEW_TARGETS = {80, 90, 120}
ON_FEW_TARGETS = re.compile(
    r"\w+\.(short_\w+|\w+_f32|forward_paged|append|batch_dbias|sum_bias|align_bias|pack_mask|pack_floats)\b"
)
MAX_PAIRS_ON_FEW_TARGETS = 60

# So are these, within another.
WIDE = re.compile(r"\w+\.wide")
MAX_WIDE_PAIRS = 23


class Pair(NamedTuple):
    name: str
    target: int
    shared_bytes: int

    @property
    def family(self):
        return tuple(self.name.split(".")[:2])

    @property
    def tokens(self):
        return set(self.name.split(".")[2:])


@functools.cache
def all_pairs():
    pairs = []
    for target in TARGETS:
        result = run(COMMAND, "variants", "--target", target)
        assert result.returncode == 0 or "no variant" in result.stderr, result.stderr
        rows = re.findall(r"^(\S+) .* (\d+) bytes", result.stdout, re.MULTILINE)
        pairs += [Pair(name, target, int(shared_bytes)) for name, shared_bytes in rows]
    return pairs


def usual_pairs():
    pairs = [pair for pair in all_pairs() if pair.target in FEW_TARGETS or not WIDE.match(pair.name)]
    return [pair for pair in pairs if pair.target in FEW_TARGETS or not ON_FEW_TARGETS.match(pair.name)]


def cover_family(pairs, chosen):
    """Adds pairs until each target occurs, and each token is both present and absent."""
    tokens = set().union(*(pair.tokens for pair in pairs))
    # An installed NVRTC may lack the later targets, so they earn nothing for a variant that an earlier one runs.
    earliest = {pair.name: max(90, pair.target) for pair in sorted(pairs, reverse=True)}
    present = {pair.name: pair.tokens for pair in pairs}
    states = {name: {(token, token in own) for token in tokens} for name, own in present.items()}
    offers = {
        pair: {pair.target} | (states[pair.name] if pair.target <= earliest[pair.name] else set()) for pair in pairs
    }
    needs = set().union(*offers.values()).difference(*(offers[pair] for pair in chosen if pair in offers))
    while needs:
        best = max(offers, key=lambda pair: len(offers[pair] & needs))
        chosen.add(best)
        needs -= offers[best]


def cover(pairs):
    chosen = {pair for pair in pairs if pair.family[0] == "hopper" and not pair.tokens & RARER}
    chosen -= {pair for pair in chosen if pair.family[1] == "forward_paged" and pair.tokens & {"e4m3", "e5m2"}}
    # Decode asks for a cache hint, which only sm_90 may take: see kernels/ptx/memory.h.
    unusual = {"f16", "e5m2", "softcap", "alibi", "invariant"}
    decodes = [pair for pair in pairs if pair.family == ("gpu", "decode") and not pair.tokens & unusual]
    chosen |= {pair for pair in decodes if pair.target == 90 or pair.tokens == {"bf16", "d128", "m16"}}
    for target in {pair.target for pair in pairs}:
        chosen.add(max((pair for pair in pairs if pair.target == target), key=lambda pair: pair.shared_bytes))
    families = defaultdict(list)
    for pair in pairs:
        families[pair.family].append(pair)
    for members in families.values():
        cover_family(members, chosen)
    return sorted(chosen)


@functools.cache
def chosen_pairs():
    return all_pairs() if os.environ.get("REGARD_TEST_ALL_VARIANTS") == "1" else cover(usual_pairs())


def inspect(pair, compiler, cache):
    """The entry that `regard compile` gives for the pair, judged."""
    env = {"REGARD_NVRTC": compiler} | ({"REGARD_CACHE_DIR": cache} if cache else {})
    result = run(COMMAND, "compile", "--target", pair.target, "--verbose", pair.name, env=env)
    if result.returncode != 0:
        return [f"{pair.name}: {result.stderr}"]
    _, path, log = result.stdout.split("\n", 2)
    assert result.stdout.startswith(f"[1/1] {pair.name}:")
    faults = find_faults(path, log)
    return [f"{pair.name}: {fault}" for fault in faults]


@pytest.mark.parametrize(("nvrtc", "target"), RUNS)
def test_variants_compile_to_sound_and_fast_code(nvrtc, target, tmp_path):
    compiler = nvrtc_file() if nvrtc == "usual" else other_nvrtc("nvrtc")
    skip_if_nvrtc_lacks(target, tmp_path, compiler)
    pairs = [pair for pair in chosen_pairs() if pair.target == target]
    if not pairs:
        pytest.skip(f"no variant runs on sm_{target}")
    # The usual cache makes a second run quick.
    usual_cache_works = entries(probe(os.environ.get("REGARD_CACHE_DIR")))[0][1] is not None
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = pool.map(lambda pair: inspect(pair, compiler, None if usual_cache_works else tmp_path), pairs)
        faults = [fault for result in results for fault in result]
    assert not faults, "\n".join(faults)


def test_cover_is_small_and_complete():
    pairs = usual_pairs()
    chosen = cover(pairs)
    on_few_targets = sum(bool(ON_FEW_TARGETS.match(pair.name)) for pair in chosen)
    wide = sum(bool(WIDE.match(pair.name)) for pair in chosen)
    assert 0 < wide <= MAX_WIDE_PAIRS
    assert 0 < len(chosen) - on_few_targets - wide <= MAX_PAIRS
    assert 0 < on_few_targets <= MAX_PAIRS_ON_FEW_TARGETS
    for describe in (lambda pair: pair.tokens, lambda pair: {pair.target}):
        wanted, found = ({(pair.family, part) for pair in some for part in describe(pair)} for some in (pairs, chosen))
        assert found == wanted


# ---- The checks can fail ----

MMA_KERNEL = """
extern "C" __global__ void __launch_bounds__(1024, 2) kernel(float *data, const unsigned *operands, int steps) {
    float sums[%d][4] = {};
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
        unsigned x = operands[step];
#pragma unroll
        for (auto &s : sums)
            asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%%0,%%1,%%2,%%3}, {%%4,%%4}, {%%4}, "
                         "{%%0,%%1,%%2,%%3};" : "+f"(s[0]), "+f"(s[1]), "+f"(s[2]), "+f"(s[3]) : "r"(x++));
    }
    float table[64]; /* indexed at run time, so it lives in local memory */
    for (int i = 0; i < steps; i++) table[operands[i] %% 64] = data[i];
    float total = table[operands[0] %% 64];
#pragma unroll
    for (auto &s : sums) total += s[0] + s[1] + s[2] + s[3];
    data[threadIdx.x] = total;
}
"""

LOADED = "[4]; for (int i = 0; i < 128; i++) sums[i / 4][i % 4] = ((volatile float *)data)[i];"

WGMMA_KERNEL = """
extern "C" __global__ void __launch_bounds__(128) kernel(float4 *data, unsigned long long descriptor, int steps) {
    float4 s = data[threadIdx.x];
    for (int step = 0; step < steps; step++) {
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        for (int k = 0; k < 2; k++) {
            asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%%0,%%1,%%2,%%3}, %%4, %%4, 1, 1, 1, 0, 0;"
                         : "+f"(s.x), "+f"(s.y), "+f"(s.z), "+f"(s.w) : "l"(descriptor));
            %s
        }
        asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
                     : "+f"(s.x), "+f"(s.y), "+f"(s.z), "+f"(s.w) :: "memory");
    }
    data[threadIdx.x] = s;
}
"""


def judge(cache, source, target=90):
    result = probe(cache, main=source, target=target)
    return find_faults(entries(result)[0][1], result.stdout), result.stdout


@pytest.mark.parametrize("target", [80, 90, 120])
def test_spills_count_only_inside_the_main_loop(tmp_path, target):
    skip_if_nvrtc_lacks(target, tmp_path)
    faults, log = judge(tmp_path, MMA_KERNEL % 1, target)
    assert uses_local_memory(log)
    assert faults == []
    [fault], _ = judge(tmp_path, MMA_KERNEL % 16, target)
    assert "in a main loop" in fault


CARRY_KERNEL = """
extern "C" __global__ void kernel(float *data, const unsigned *operands, int steps, int run) {
    volatile float carry[%d];
    float s[4] = {};
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
        asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%%0,%%1,%%2,%%3}, {%%4,%%4}, {%%4}, "
                     "{%%0,%%1,%%2,%%3};" : "+f"(s[0]), "+f"(s[1]), "+f"(s[2]), "+f"(s[3]) : "r"(operands[step]));
        if (%s)
            for (int i = 0; i < 32; i++) carry[run + i] += s[i %% 4];
    }
    data[threadIdx.x] = s[0] + s[1] + s[2] + s[3] + carry[steps];
}
"""


def test_a_carry_must_be_small_and_off_the_main_loops_path(tmp_path):
    assert judge(tmp_path, CARRY_KERNEL % (128, "step == run"))[0] == []
    [fault], _ = judge(tmp_path, CARRY_KERNEL % (128, "true"))
    assert "in a main loop" in fault
    [fault], _ = judge(tmp_path, CARRY_KERNEL % (512, "step == run"))
    assert "more than a carry" in fault


def test_much_spilling_is_found_outside_a_main_loop_too(tmp_path):
    [fault], _ = judge(tmp_path, (MMA_KERNEL % 32).replace("step < steps", "step < 1").replace("[4] = {};", LOADED))
    assert "bytes of spill stores" in fault


def test_serialised_wgmma_is_found(tmp_path):
    assert judge(tmp_path, WGMMA_KERNEL % "")[0] == []
    [fault], _ = judge(tmp_path, WGMMA_KERNEL % "s.x *= 3;")
    assert "serialized" in fault


def code_of(steps):
    return Code("\n".join(step if step[0] == "." else f"  /*0000*/ {step}" for step in steps))


def test_outer_loops_and_slow_paths_are_not_main_loops():
    def spills(inner, slow_path):
        steps = f"""NOP|.L_item:|HGMMA.64|STL [R1], R0|.L_tile:|HGMMA.64|@P0 BRA `(.L_slow)|.L_back:|HGMMA.64|{inner}
            |@P1 BRA `(.L_tile)|LDL R0, [R1]|@P2 BRA `(.L_item)|EXIT|.L_slow:|{slow_path}|BRA `(.L_back)""".split("|")
        return local_accesses_in_main_loops(code_of(steps))

    assert spills("NOP", "NOP") == 0
    assert spills("LDL.64 R2, [R1]", "NOP") == 1
    assert spills("NOP", "@P3 STL [R1], R2") == 1
    assert spills("NOP", "STL [R7+0x4], R2") == 0
    assert spills("@P3 STL [R7+0x4], R2", "NOP") == 1


@pytest.mark.parametrize(
    ("steps", "faults"),
    [
        ("LDCU.64 UR4, c[0x0][0x358]|LDG.E R0, desc[UR4][R2.64]", []),
        ("UMOV UR4, URZ|R2UR UR5, R1|LDG.E R0, desc[UR4][R2.64]", []),
        ("LDCU.128 UR4, c[0x0][0x380]|LDG.E R0, desc[UR5][R2.64]", ["desc[UR5] is odd"]),
        ("UMOV UR4, URZ|LDG.E R0, desc[UR4][R2.64]", ["desc[UR4] is unwritten"]),
        ("LDG.E R0, desc[UR4][R2.64]|ULDC.64 UR4, c[0x0][0x208]", ["desc[UR4] is unwritten"]),
        ("@P0 BRA `(.L_x)|ULDC.64 UR4, c[0x0][0x208]|.L_x:|STG.E desc[UR4][R2.64], R0", ["desc[UR4] is unwritten"]),
    ],
)
def test_a_descriptor_must_be_even_and_written_on_every_path(steps, faults):
    assert bad_descriptors(code_of([*steps.split("|"), "EXIT"])) == faults


COPY_KERNEL = """
extern "C" __global__ void kernel(const char *from, int steps) {
    extern __shared__ char memory[];
    unsigned long long policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %%0, 1.0;" : "=l"(policy));
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
        unsigned to = (unsigned)__cvta_generic_to_shared(memory) + 4096 * (step & 3) + 16 * threadIdx.x;
        asm volatile("%s" :: "r"(to), "l"(from + 4096 * step + 16 * threadIdx.x), "l"(policy) : "memory");
    }
}
"""


def test_a_miscompiled_cache_hint_is_found(tmp_path):
    version = re.search(r"nvrtc: (\d+)\.(\d+)", probe(tmp_path, "system").stdout)
    if not (13, 0) <= tuple(map(int, version.groups())) <= (13, 2):
        pytest.skip("needs an NVRTC that has the fault: 13.0 to 13.2")
    assert judge(tmp_path, COPY_KERNEL % "cp.async.cg.shared.global [%0], [%1], 16;", 120)[0] == []
    [fault], _ = judge(tmp_path, COPY_KERNEL % "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;", 120)
    assert "desc[UR1] is odd" in fault
