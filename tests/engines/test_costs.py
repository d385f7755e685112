"""Memory and work grow no faster than the job on the GPU engines. Work is counted on the simulator, never timed."""

import collections
import heapq

import pytest
import torch

from tests.engines.cases import CASES
from tests.engines.support import over_backends
from tests.harness.backends import BACKENDS
from tests.harness.case import Case, Packed
from tests.harness.layout import describe, lay_out
from tests.harness.problem import Problem, check
from tests.sim import simulator

TWO = Case(q=Packed((8192, 8192)), heads=8, dim=128, causal=True)
UNUSED = TWO.but(q=Packed((8192, 8192) + (0,) * 4096))
STATS_BYTES = 560  # of a head's tile of 64 rows, and its share of the lists


def workspace_bytes(case, backend, which="backward"):
    problem, args = describe(case, lay_out(case), **backend.fields)
    return backend.plan(problem, args[which]).workspace_size(problem)


@over_backends("form", lambda backend: [("packed",), ("dense",)], prefixes=("sim-hopper", "sim-mma-80"))
def test_tiny_sequences_need_one_fp32_dq_and_their_stats(backend, form):
    case = Case(q=Packed((4,) * 100000), heads=8) if form == "packed" else Case(q=4, batch=100000, heads=8)
    fp32_dq = 4 * 400000 * 8 * 64
    assert workspace_bytes(case, backend) <= 1.12 * fp32_dq + 100000 * 8 * STATS_BYTES


@over_backends(prefixes=("sim-hopper", "sim-mma-80"))
def test_unused_offsets_need_little_workspace(backend):
    assert workspace_bytes(UNUSED, backend) <= 1.06 * workspace_bytes(TWO, backend) + 4096 * 8 * STATS_BYTES
    assert workspace_bytes(UNUSED, backend, "forward") <= 4096 * 64


@over_backends(prefixes=("sim-hopper", "sim-mma-80"))
def test_unused_offsets_change_no_kernel(backend):
    two, unused = ({which: route.variants for which, route in backend.routes(case).items()} for case in (TWO, UNUSED))
    assert unused == two


@over_backends(prefixes=("sim-hopper", "sim-mma-80"))
def test_a_packed_decode_without_hints_stays_a_decode(backend):
    case = Case(q=Packed((1,) * 64), kv=Packed((500,) * 64), heads=8, backward=False)
    assert b"gpu.decode" in backend.routes(case)["forward"].variants


def logged(case, backend, paths, place, values, passes=("forward", "backward")):
    """The rows of three `values`, in C, that the kernels give each time one passes the end of the pattern `place`."""
    problem = Problem(case, backend)
    log = torch.zeros(3 << 16, dtype=torch.int32)
    code = f"\\g<0> {{ int *log_ = (int *){log.data_ptr()}ull, row_[3] = {{{values}}}, at_ = 3 * ++log_[0];"
    code += " for (int i_ = 0; i_ < 3; i_++) log_[at_ + i_] = row_[i_]; }"
    for which in ("forward", "backward"):
        problem.prepare(which)
        if which not in passes:
            problem.run(which)
    with simulator.patched(paths, place, code):
        for which in passes:
            reachable = {**problem.buffers, "log": Log(log.data_ptr(), 4 * len(log))}
            assert backend.watch(lambda which=which: problem.launch(which), reachable, 0) == []
    return log[3 : 3 + 3 * log[0]].view(-1, 3).tolist()


Log = collections.namedtuple("Log", "address size")


@over_backends(prefixes=("sim-hopper", "sim-mma-80"))
def test_unused_offsets_start_few_blocks(backend):
    case = Case(q=Packed((600, 300) + (0,) * 4096), heads=1, causal=True, left=20, hints=(600, 600))
    place = r"KERNEL\(regard_(?:ograd_dot_o|mma_forward|mma_convert_dq), .*\{"
    grids = logged(case, backend, "*.cu", place, "(int)cta_count(), 0, 0")
    assert 0 < max(blocks for blocks, _, _ in grids) < 200


@over_backends(prefixes=("sim-hopper", "sim-mma-80", "gpu"))
def test_more_tiny_sequences_than_blocks(backend):
    lengths = (1, 0, 2, 3, 9) * 26 + (140,)
    check(Case(q=Packed(lengths), heads=1, causal=True, hints=(140, 140)), backend)


@pytest.mark.sim
def test_a_bias_by_key_visits_only_the_rows_that_see_each_key():
    case = Case(q=1024, heads=1, dim=32, causal=True, left=16, bias="f32", bias_axes="d", d_bias=True)
    place = r"Range seen = band_keys\(band, at\.row, at\.row \+ TILE\);"
    rows = logged(case, BACKENDS["sim-mma-80"], "dbias/dbias.cu", place, "at.row, own.key, 0", ["backward"])
    assert {row - key for row, key, _ in rows} == {0, 64}


def count_misses(items, workers, capacity):
    """Each worker takes the next item when it is free, and a step in each unit of time. The cache keeps the latest."""
    free, visits = [0] * workers, []
    for steps in items:
        start = heapq.heappop(free)
        visits += enumerate(steps, start)
        heapq.heappush(free, start + len(steps))
    cache, misses = collections.OrderedDict(), 0
    for _, tile in sorted(visits):
        misses += cache.pop(tile, True)
        cache[tile] = False
        if len(cache) > capacity:
            cache.popitem(last=False)
    return misses


@pytest.mark.sim
@pytest.mark.parametrize(("heads", "heads_kv", "dim"), [(6, 1, 64), (6, 1, 192)])
def test_a_windowed_backward_finds_its_tiles_in_the_cache(heads, heads_kv, dim):
    """An H100's L2 holds about four tiles of Q, dO and sums for each SM. Most are to be fetched only once."""
    backend = BACKENDS["sim-hopper"]
    case = Case(q=2048, heads=heads, heads_kv=heads_kv, dim=dim, causal=True, left=255)
    place = r"INLINE void load_step\([^{]*\{"
    steps = logged(
        case, backend, "hopper/items.h", place, "(int)item->ticket, item->q.head + step.head, step.row", ["backward"]
    )
    items = collections.defaultdict(list)
    for ticket, *tile in steps:
        items[ticket].append(tuple(tile))
    misses = count_misses([items[ticket] for ticket in sorted(items)], 8, 4 * 8)
    assert misses <= 1.5 * heads * 2048 // 64


ORDERS = ("by-head", "by-head-packed-deterministic", "by-head-sorted-small-deterministic", "sliding-first")


@over_backends("name", lambda backend: [(name,) for name in ORDERS], ("sim-hopper", "sim-mma-80"))
def test_each_order_of_key_blocks(backend, name):
    """They are larger than the named cases that the simulator takes by itself."""
    assert check(CASES[name], backend, ["backward"]) == ["backward"]
