"""The scenes of gpu_scenes.py and random functions, on the simulator and on a real GPU."""

import pytest

from regard._function import graph
from tests.engines.suites import SCALE
from tests.harness import binding
from tests.harness.backends import BACKENDS
from tests.harness.case import Case
from tests.harness.layout import describe, lay_out
from tests.scores.gpu_scenes import SCENES, run_scene
from tests.scores.posing import over_scenes, run_on

# Every function has kernels of its own, so the simulator takes all scenes only from a scale of 2 on.
SAMPLES = {
    "sim-hopper": [
        "sums_by_row_column_diagonal_and_pair",
        "a_heavy_key_in_a_later_block",
        "key_terms",
        "ramps",
        "steep_ramps",
        "paged",
        "paged_prefill",
        "deterministic",
    ],
    "sim-mma-80": ["sums_by_row_column_diagonal_and_pair", "fp32"],
    "sim-mma-120": ["slopes_and_largest_logit_alone"],
}


def scenes(backend):
    if backend.device != "cuda" and SCALE < 2:
        return ["+".join(SAMPLES[backend.name])]
    count = int((20 if backend.device == "cuda" else 3) * SCALE)
    return [*SCENES, *map(str, range(backend.engine == "mma", 2 * count, 2))]


@over_scenes(scenes)
def test_scene(backend, scene):
    run_on(backend, run_scene, scene)


@pytest.mark.sim
def test_a_plan_serves_one_function_and_modest_calls():
    f32, case = binding.DTYPES["f32"], Case()
    nodes = (binding.Node * 3)((graph.SCORE, f32), (graph.SCALAR, f32), (graph.MULTIPLY, f32, (0, 1)))
    scalars = (binding.Scalar * 1)(binding.Scalar(real=2))
    problem, args = describe(case, lay_out(case), **BACKENDS["sim-mma-80"].fields)
    problem.score = binding.Function(nodes, scalars, None, 3, 1, 0)
    plan = BACKENDS["sim-mma-80"].plan(problem, args["forward"])
    scalars[0].real = -7
    plan.workspace_size(problem)
    scalars[0].real = 1e30
    with pytest.raises(binding.RegardError, match="a factor beyond"):
        plan.workspace_size(problem)
    nodes[2].op = graph.ADD
    with pytest.raises(binding.RegardError, match="score has other nodes"):
        plan.workspace_size(problem)
