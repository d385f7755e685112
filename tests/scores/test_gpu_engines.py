"""The scenes of gpu_scenes.py and random functions, on the simulator and on a real GPU."""

from tests.engines.suites import SCALE
from tests.scores.gpu_scenes import SCENES, run_scene
from tests.scores.posing import over_scenes, run_on

# Every function has kernels of its own, so the simulator takes all scenes only from a scale of 2 on.
SAMPLES = {
    "sim-hopper": ["sums_by_row_column_diagonal_and_pair", "key_terms", "ramps", "paged", "deterministic"],
    "sim-mma-80": ["sums_by_row_column_diagonal_and_pair"],
    "sim-mma-120": ["slopes_and_largest_logit_alone"],
}


def scenes(backend):
    if backend.device != "cuda" and SCALE < 2:
        return ["+".join(SAMPLES[backend.name])]
    return [*SCENES, *map(str, range(int((30 if backend.device == "cuda" else 3) * SCALE)))]


@over_scenes(scenes)
def test_scene(backend, scene):
    run_on(backend, run_scene, scene)
