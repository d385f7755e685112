"""A C caller's default thread count follows the CPU quota. The control groups are plain files that the test writes."""

import subprocess
from pathlib import Path

import pytest

from tests.harness.binding import BUILD, ROOT

CORES = 6  # of the posed machine
V2 = "30 20 0:26 {root} {here}/groups rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = "31 20 0:27 {root} {here}/groups rw - cgroup cgroup rw,cpu,cpuacct"
CPUSET = "32 20 0:28 / {here}/sets rw - cgroup cgroup rw,cpuset"
UNIFIED = "33 20 0:29 / {here}/unified rw - cgroup2 cgroup2 rw"
DISK = "20 1 8:1 / / rw - overlay overlay rw,lowerdir=" + "/layer:" * 2000


def v2(**limits):
    return {f"groups/{'/'.join(path.strip('_'))}/cpu.max": limit for path, limit in limits.items()}


def v1(folder, quota, period=100000):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": period}


# The process's groups, the mounts, the part of the hierarchy that they show, the files, and the threads.
SETTINGS = {
    "v2": ("0::/", [V2], "/", v2(_="300000 100000"), 3),
    "v2-rounds-up": ("0::/", [V2], "/", v2(_="75000 50000"), 2),
    "v2-part-of-a-core": ("0::/", [V2], "/", v2(_="1000 100000"), 1),
    "v2-above-the-cores": ("0::/", [V2], "/", v2(_="17592186044415 1000"), CORES),
    "v2-unlimited": ("0::/a", [V2], "/", v2(a="max 100000"), CORES),
    "v2-limit-above": ("0::/a/b/c", [V2], "/", v2(a="200000 100000", ab="max 100000", abc="400000 100000"), 2),
    "v2-limit-below": ("0::/a/b", [V2], "/", v2(a="500000 100000", ab="300000 100000", ac="100000 100000"), 3),
    "v2-outside-the-namespace": ("0::/../a", [V2], "/", v2(_="200000 100000"), CORES),
    "v2-escaped-root": ("0::/a\\x2db/c", [V2], "/a\\134x2db", v2(c="400000 100000"), 4),
    "v1": ("4:cpu,cpuacct:/a", [V1], "/", v1("groups/a", 400000), 4),
    "v1-unlimited": ("4:cpu,cpuacct:/a", [V1], "/", v1("groups/a", -1), CORES),
    "v1-limit-above": ("4:cpu,cpuacct:/a/b", [V1], "/", v1("groups/a", 20000, 10000) | v1("groups/a/b", -1), 2),
    "v1-own-group-mounted": ("4:cpu,cpuacct:/docker/1f", [V1], "/docker/1f", v1("groups", 300000), 3),
    "v1-other-group-mounted": ("4:cpu,cpuacct:/docker/1f2", [V1], "/docker/1f", v1("groups", 300000), CORES),
    "hybrid": (
        "5:cpuset:/b\n4:cpu,cpuacct:/a\n0::/b",
        [CPUSET, UNIFIED, V1],
        "/",
        v1("groups/a", 500000) | v1("groups/b", 100000) | v1("sets/a", 100000),
        5,
    ),
    "not-mounted": ("0::/", [], "/", v2(_="300000 100000"), CORES),
    "damaged": ("0::/a/b\nnonsense\n", [V2, " - ", "1 - cgroup2"], "/", v2(_="300000 0", a="", ab="300000"), CORES),
}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("quota") / "posed_machine"
    source = Path(__file__).with_name("posed_machine.c")
    flags = ["-D_GNU_SOURCE", f"-I{ROOT}/include", f"-L{BUILD}", f"-Wl,-rpath,{BUILD}", "-lregard"]
    subprocess.run(["cc", source, "-o", path, *flags], check=True)
    return path


def default_threads(program, folder):
    return int(subprocess.run([program], cwd=folder, check=True, capture_output=True).stdout)


@pytest.mark.parametrize("name", SETTINGS)
def test_default_threads(program, tmp_path, name):
    groups, mounts, root, files, threads = SETTINGS[name]
    folder = tmp_path / "a space"
    mountinfo = "\n".join([DISK, *mounts]).format(root=root, here=str(folder).replace(" ", "\\040"))
    for path, text in (files | {"cgroup": groups, "mountinfo": mountinfo}).items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(f"{text}\n")
    assert default_threads(program, folder) == threads


def test_a_system_without_control_groups(program, tmp_path):
    assert default_threads(program, tmp_path) == CORES
