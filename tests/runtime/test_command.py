"""The `regard` command and the C examples."""

import re

import pytest

from tests.runtime.programs import BUILD, COMMAND, MOCK_DRIVER, ROOT, nvrtc_file, run

COMMANDS = ["info", "variants", "explain", "compile", "bench"]


@pytest.fixture
def regard(tmp_path):
    def call(line, code=0, **env):
        result = run(COMMAND, *line.split(), env={"REGARD_CACHE_DIR": tmp_path, "REGARD_NVRTC": nvrtc_file(), **env})
        assert result.returncode == code, result.stdout + result.stderr
        return result.stdout + result.stderr

    return call


def names(text):
    return [line.split()[0] for line in text.splitlines()]


def test_help_and_version(regard):
    assert all(f"\n  {command} " in regard("--help") for command in COMMANDS)
    assert regard("", code=2) == regard("--help")
    assert re.fullmatch(r"regard \d+\.\d+\.\d+\n", regard("--version"))


def test_manual_lists_the_same_options_as_help(regard):
    helped = {option for command in COMMANDS for option in re.findall(r"  (--\S+)", regard(f"{command} --help"))}
    assert helped | {"--help", "--version"} == set(
        re.findall(r"--[a-z][a-z-]+", (ROOT / "docs/reference/cli.md").read_text())
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("frobnicate", "'frobnicate' is not a command"),
        ("info extra", "unexpected argument 'extra'"),
        ("bench --target 90", "bench has no option --target"),
        ("bench --seq", "--seq needs a value"),
        ("bench --seq 12x", "--seq is '12x'"),
        ("bench --batch=0", "--batch is 0, but must be from 1"),
        ("bench --window-left 99999999999999999999", "64-bit integer"),
        ("bench --causal=no", "--causal takes no value"),
        ("bench --dtype int8", "--dtype is 'int8'"),
        ("bench --scale big", "--scale is 'big'"),
        ("bench --device cuda:x", "--device is 'cuda:x'"),
        ("bench --d-bias", "--d-bias needs --bias"),
        ("bench --batch 500000000 --seq 500000000", "at most 2^56"),
        ("bench --window-left -3", "window_left is -3"),
        ("bench --heads 8 --heads-kv 3", "heads_kv"),
        ("explain --scale nan", "scale is nan"),
        ("explain --target 91", "target is 91"),
        ("explain --target 90 --device cpu", "not both"),
        ("compile", "--target 90"),
    ],
)
def test_mistakes_are_named(regard, line, message):
    assert message in regard(line, code=2)


def test_info(regard, tmp_path):
    text = regard("info")
    for part in ("reference", "install NVIDIA's GPU driver", str(nvrtc_file()), f"cache: {tmp_path}"):
        assert part in text
    assert "device 0: Mock 0, sm_90" in regard("info", REGARD_CUDA_DRIVER=MOCK_DRIVER)


def test_variants_by_target_and_filter(regard):
    everything = names(regard("variants"))
    assert len(set(everything)) == len(everything)
    wanted = [name for name in everything if re.search(r"hopper\..*\.d128", name)]
    assert wanted
    assert names(regard("variants --target sm_90 hopper.*.d128")) == wanted
    assert "no variant matches" in regard("variants --target 120 hopper", code=1)


def test_explain(regard):
    assert "hopper.forward.bf16.d128" in regard("explain --target 90 --causal")
    assert "hopper.forward.f16.d64" in regard("explain --dtype f16 --dim 64", REGARD_CUDA_DRIVER=MOCK_DRIVER)
    assert regard("explain --backward --dtype f64 --engine reference").startswith("backward on the CPU")
    assert "hopper: declines" in regard("explain --target 80 --engine hopper", code=1)


def test_compile_fills_the_cache_with_a_problems_variants(regard, tmp_path):
    problem = "--target 90 --forward --dim 64 --causal"
    route = re.findall(r"hopper\.\S+", regard(f"explain {problem}"))
    assert f"{len(route)} compiled and 0 already cached" in regard(f"compile {problem} --jobs 2")
    assert sorted(path.name.split(".sm_90.")[0] for path in tmp_path.iterdir()) == sorted(route)
    text = regard(f"compile --target 90 --verbose {route[0]}")
    assert text.startswith(f"[1/1] {route[0]}: cached\n{tmp_path}/")
    assert "registers" in text


def test_compile_fails_without_nvrtc(regard):
    assert "pip install" in regard("compile --target 90", code=1, REGARD_NVRTC="/nonexistent")


def checked(text):
    return re.findall(r"^  (\w+) +ok ", text, re.MULTILINE)


@pytest.mark.parametrize(
    ("options", "outputs"),
    [
        ("--seq 350 --heads 2 --causal --window-left 40", "dq dk dv"),
        ("--seq-q 330 --seq-kv 40 --heads 2 --causal --alibi --dtype f16 --deterministic", "dq dk dv"),
        ("--seq-q 310 --seq-kv 320 --heads 1 --top-left --window-right 3 --window-left 9 --bias bool", "dq dk dv"),
        ("--seq 310 --heads 2 --batch 2 --dropout 0.3 --causal", "dq dk dv"),
        ("--seq-q 20 --seq-kv 50 --dropout 0.3 --causal --dtype f64", "dq dk dv"),
        ("--seq 33 --batch 3 --heads 6 --heads-kv 2 --packed --padded --bhsd --dim-v 24 --d-lse", "dq dk dv"),
        ("--seq 40 --batch 2 --softcap 3 --scale -0.5 --bias f32 --d-bias --alibi", "dq dk dv d_bias"),
        ("--seq 40 --batch 2 --sinks --d-sinks --dtype bf16 --batch-invariant --threads 1", "dq dk dv d_sinks"),
        ("--seq 40 --causal --window-left 0 --dtype bf16", "dq dk dv"),
        ("--seq 40 --scale 0", "dq dk dv"),
        ("--seq-q 2 --seq-kv 70 --batch 3 --page-size 16 --packed --dtype bf16 --kv-dtype e4m3", ""),
        ("--seq 40 --dtype e4m3 --out-dtype e5m2 --forward", ""),
    ],
)
def test_bench_checks_each_output(regard, options, outputs):
    text = regard(f"bench --dim 16 {options}")
    assert checked(text) == ["o", "lse", *outputs.split()]
    assert re.findall(r"^(\w+) .* TFLOP/s", text, re.MULTILINE) == ["forward", "backward"][: 1 + bool(outputs)]


def test_bench_counts_only_visible_pairs(regard):
    text = regard("bench --batch 3 --seq-q 20 --seq-kv 25 --heads 2 --dim 16 --dim-v 8 --causal --window-left 9")
    pairs = 3 * 2 * sum(i + 5 - 9 <= j <= i + 5 for i in range(20) for j in range(25))
    counted = [float(number) * 1e9 for number in re.findall(r"\((\S+) GFLOP", text)]
    assert counted == pytest.approx([2 * pairs * (16 + 8), 2 * pairs * (3 * 16 + 2 * 8)], rel=1e-3)


def test_bench_never_drops_what_was_asked_for(regard):
    assert "paged" in regard("bench --seq 32 --page-size 16 --backward", code=1)
    assert "install NVIDIA's GPU driver" in regard("bench --device cuda", code=1)


@pytest.mark.parametrize("kind", [{}, {"SPOIL_NAN": 1}], ids=["slightly", "nan-outside-the-part"])
@pytest.mark.parametrize("output", ["o", "lse", "dq", "dk", "dv"])
def test_bench_fails_on_a_wrong_result(regard, output, kind):
    spoiler = BUILD / "runtime/libwrong_results.so"
    text = regard("bench --seq 32 --batch 2 --heads 2 --dim 16", code=1, LD_PRELOAD=spoiler, SPOIL=output, **kind)
    assert re.search(rf"^  {output} +WRONG", text, re.MULTILINE)
    assert "TFLOP/s" not in text


def test_cpu_example():
    result = run(BUILD / "examples/causal_forward")
    assert result.returncode == 0, result.stderr
    assert "token 5: 2.500" in result.stdout
