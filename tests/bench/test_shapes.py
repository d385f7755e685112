import csv
from dataclasses import replace

import pytest

from bench.problem import Problem
from bench.results import RECORDED
from bench.shapes import MASKS, PADDINGS, Shape, read_shapes
from bench.sheet import SheetError
from bench.sweep import draw_paged_sweep, draw_sdpa_sweep, draw_sweep

HEADER = "suite,name,passes,dtype,batch,heads_q,heads_kv,seq_q,seq_kv,dim_qk,dim_v,window_left,window_right,lengths"
ROWS = ["a,long,fwd bwd,bf16,1,16,4,4096,8192,192,128,511,0,", "b,packed,fwd,fp16,2,8,8,30,30,64,64,-1,-1,30 7"]
PLAIN = "\n".join([HEADER, *ROWS]) + "\n"
EXPECTED = [
    Shape("a", "long", ("fwd", "bwd"), "bf16", 1, 16, 4, 4096, 8192, 192, 128, 511, 0),
    Shape("b", "packed", ("fwd",), "fp16", 2, 8, 8, 30, 30, 64, 64, lengths=(30, 7)),
]
SAVED_FORMS = {
    "plain": PLAIN.encode(),
    "byte-order mark": PLAIN.encode("utf-8-sig"),
    "utf-16 with tabs": PLAIN.replace(",", "\t").encode("utf-16"),
    "utf-16 with no mark": PLAIN.encode("utf-16-le"),
    "semicolons": PLAIN.replace(",", ";").encode(),
    "separator line": ("sep=;\n" + PLAIN.replace(",", ";")).encode(),
    "crlf": PLAIN.replace("\n", "\r\n").encode(),
    "cr": PLAIN.replace("\n", "\r").encode(),
    "empty rows": PLAIN.replace("\n", "\n\n,,,,\n").encode(),
    "empty columns": PLAIN.replace("\n", ",,\n").encode(),
    "title": ("Größen; Mai,,,\n\n" + PLAIN).encode("cp1252"),
    "other column": PLAIN.replace("\n", ",remarks\n").encode(),
    "column marked as a remark": PLAIN.replace("\n", ",#team\n").encode(),
    "exponents": PLAIN.replace("4096", "4.096E+03").encode(),
    "upper case": PLAIN.upper().encode(),
    "spaces": PLAIN.replace(",", " , ").replace("_", " ").encode(),
    "formatted numbers": PLAIN.replace("4096", '"4,096"').replace("8192", "8192.00").encode(),
}


def read(tmp_path, data):
    (tmp_path / "shapes.csv").write_bytes(data)
    return read_shapes(tmp_path / "shapes.csv")


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_reads_what_spreadsheets_save(tmp_path, form):
    assert [vars(shape) for shape in read(tmp_path, SAVED_FORMS[form])] == [vars(shape) for shape in EXPECTED]


def test_optional_columns_have_defaults(tmp_path):
    (shape,) = read(tmp_path, b"dim_qk,name,seq_q,heads_q,batch\n64,x,100,4,2")
    assert vars(shape) == vars(Shape("default", "x", ("fwd",), "bf16", 2, 4, 4, 100, 100, 64, 64))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("4096", "4k", "line 2: seq_q is '4k'; it must be a whole number, at least 1"),
        ("4096", "16.000", "line 2: seq_q is '16.000', which can be read two ways"),
        ("4096", "40.5", "line 2: seq_q is '40.5'"),
        ("511", "-2", "line 2: window_left is '-2'"),
        ("fp16", "fp64", "line 3: dtype is 'fp64'; it must be one of bf16"),
        ("16,4", "16,5", "line 2: heads_q is 16; it must be a multiple of heads_kv, 5"),
        ("30 7", "30", "line 3: batch is 2; it must be the count of lengths, 1"),
        ("30 7", "31 7", "line 3: .* the longest, 31"),
        ("30 7", "30,7", "line 3: 15 cells, but the header has 14"),
        (",-1,-1,30 7", "", "line 3: 11 cells, but the header has 14"),
        ("b,packed", "a,long", "line 3: the suite a already has a row named long"),
        ("window_left", "window_lfet", "line 1: unknown column window_lfet"),
        ("window_right", "causal", "line 1: unknown column causal"),
        ("window_left", "window", "line 1: unknown column window;"),
        ("heads_kv", "kv_heads", "line 1: unknown column kv_heads"),
        ("dtype", "precision", "line 1: unknown column precision"),
        ("lengths", "", "line 3: 14 cells, but the header has 13"),
        ("30 7", "30 7\n,Total,,,3,24,12,4126,8222,256,192,510,-1,", "line 4: total looks like the sum"),
        ("batch,", "", "line 1: the header lacks the column batch"),
        (PLAIN, "", "no header"),
        (PLAIN, HEADER, "no rows"),
        (PLAIN, "PK\x03\x04", "save it as CSV"),
    ],
)
def test_errors_name_the_line_and_the_cause(tmp_path, old, new, message):
    with pytest.raises(SheetError, match=message):
        read(tmp_path, PLAIN.replace(old, new).encode())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["größe", "b1\N{MULTIPLICATION SIGN}d64"])
def test_a_name_keeps_its_letters(tmp_path, encoding, name):
    assert read(tmp_path, PLAIN.replace("long", name).encode(encoding))[0].name == name


SHORT = "name,batch,heads_q,seq_q,dim_qk,dim_v\n"


@pytest.mark.parametrize(
    "rows",
    [
        "x,1,8,4,096,64",
        "x,1,8,8,192,64",
        "x,1,8,16,384,128",
        "x,1,8,2,500,64,",
        "x,1,8,1,500,128",
        "x,1,8,2,500,64\ny,1,8,90,64",
        "x,1,024,8,90,64",
    ],
)
def test_a_number_that_a_comma_may_have_split_is_refused(tmp_path, rows):
    with pytest.raises(SheetError, match=r"line 2: \d+,\d+ under \w+ can be read two ways"):
        read(tmp_path, (SHORT + rows).encode())


def test_neighbouring_numbers_stay_two(tmp_path):
    shapes = read(tmp_path, (SHORT + "x,16,128,1,128,128\ny,1,8,8,192.0,128\nz,8,16,384,64,").encode())
    assert [(shape.seq_q, shape.dim_qk) for shape in shapes] == [(1, 128), (8, 192), (384, 64)]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ("64,,spiral,", "pattern is 'spiral'"),
        ("64,,documents,", "has 0 numbers; it takes 1"),
        ("64,0,documents 9,", "takes no window"),
        ("70,,documents 9,", "needs them equal"),
        ("70,0,,sdpa", "causal only if square"),
    ],
)
def test_a_pattern_must_fit_its_row(tmp_path, cells, message):
    with pytest.raises(SheetError, match=message):
        read(
            tmp_path,
            f"name,batch,heads_q,dim_qk,seq_q,seq_kv,window_right,pattern,interface\nx,1,1,8,64,{cells}".encode(),
        )


CACHE = "name,batch,heads_q,seq_q,seq_kv,dim_qk,page_size,lengths_kv,cache_dtype\nx,2,4,1,40,64,16,40 3,E4M3"


def test_a_cache_counts_only_its_used_keys_at_their_own_size(tmp_path):
    (shape,) = read(tmp_path, CACHE.encode())
    assert (shape.page_count, shape.flop("fwd")) == (3 + 1, 43 * 4 * 4 * 64)
    assert shape.bytes("fwd") == 43 * 4 * 128 + 2 * 4 * 128 * 2
    for old, new, message in (("40 3", "39 3", "the longest, 39"), (",16,", ",,", "must be paged")):
        with pytest.raises(SheetError, match=message):
            read(tmp_path, CACHE.replace(old, new).encode())


def test_work_matches_the_record():
    shapes = {(shape.suite, shape.name): shape for shape in read_shapes()}
    rows = list(csv.DictReader(RECORDED.read_text().splitlines()))
    assert {(row["suite"], row["name"], row["pass"]) for row in rows} == {
        (*key, pass_) for key, shape in shapes.items() for pass_ in shape.passes if shape.suite != "cache"
    }
    for row in rows:
        shape = shapes[row["suite"], row["name"]]
        uncounted = shape.pattern in MASKS and shape.name != "prefix-lm"  # these take seconds each
        if shape.pattern in MASKS | PADDINGS and not uncounted:
            counted = Problem(replace(shape, heads_q=1, heads_kv=1, dim_qk=1, dim_v=1), "cpu").counted()
            shape = replace(shape, seen_pairs=counted.seen_pairs, seen_keys=counted.seen_keys)
        assert uncounted or shape.flop(row["pass"]) / 1e9 == pytest.approx(float(row["gflop"]), abs=0.006), row
        assert shape.bytes(row["pass"]) / 1e6 == pytest.approx(float(row["megabytes"]), abs=0.06), row


def test_a_sweep_follows_its_seed_and_covers_what_people_run():
    assert draw_sweep(1) == draw_sweep(1) != draw_sweep(2)
    sweeps = [draw_sweep(seed) for seed in range(5)]
    for sweep in sweeps:
        assert len({shape.name for shape in sweep}) == 48
        assert {shape.heads_q / shape.heads_kv for shape in sweep} == set(range(1, 9))
        assert {shape.dim_qk for shape in sweep} == {64, 80, 96, 128, 192, 256}
        forms = {(s.window_left >= 0, s.window_right, bool(s.lengths), s.seq_q < s.seq_kv) for s in sweep}
        assert len(forms) == 9
    shapes = [shape for sweep in sweeps for shape in sweep]
    lengths = [length for shape in shapes for length in (*shape.query_lengths, *shape.key_lengths)]
    assert 100 <= min(lengths) < 110 and max(lengths) == 32768
    windows = [shape.window_left for shape in shapes if shape.window_left >= 0]
    assert 128 <= min(windows) < 200 and 6000 < max(windows) <= 8191
    assert max(shape.heads_q for shape in shapes) == 64


def test_the_paged_sweep_covers_a_server_s_steps():
    sweep = draw_paged_sweep(1)
    assert sweep == draw_paged_sweep(1) != draw_paged_sweep(2)
    assert len({shape.name for shape in sweep}) == 48
    assert {shape.page_size for shape in sweep} == {16, 32, 64, 256}
    assert sum(shape.window_left >= 0 for shape in sweep) == 12
    assert sum(min(shape.query_lengths) == 1 and shape.seq_q >= 128 for shape in sweep) == 16
    for shape in sweep:
        assert (shape.batch, shape.seq_kv) == (len(shape.lengths_kv), max(shape.lengths_kv))
        assert all(queries <= keys for queries, keys in zip(shape.query_lengths, shape.key_lengths, strict=True))


def test_the_sdpa_sweep_covers_masks_biases_short_lengths_small_dims_and_fp32():
    sweep = draw_sdpa_sweep(1)
    assert sweep == draw_sdpa_sweep(1) != draw_sdpa_sweep(2)
    assert len({shape.name for shape in sweep}) == 48
    assert all(shape.interface == "sdpa" and shape.fits_sdpa for shape in sweep)
    assert len({(shape.pattern, shape.causal, shape.seq_kv <= 64) for shape in sweep}) == 12
    assert sum(shape.dtype == "fp32" for shape in sweep) == 12
    assert sum(shape.dim_qk < 64 for shape in sweep) == 24
