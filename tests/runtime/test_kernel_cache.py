"""The kernel cache, with the real NVRTC and no GPU."""

import ctypes
import fcntl
import hashlib
import os
import resource
import shutil
import signal
import stat
import struct
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

from tests.runtime.programs import PROBE, TARGETS, entries, mock_load, nvrtc_file, probe, run, skip_if_nvrtc_lacks

TRAILER_BYTES = 48


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "new/cache"


def compile_once(cache, **settings):
    [entry] = entries(probe(cache, **settings))
    return entry


def test_second_process_finds_the_entry_and_its_log(cache):
    first, second = probe(cache), probe(cache)
    [(cached, path)] = entries(first)
    assert not cached
    assert entries(second) == [(True, path)]
    assert "registers" in second.stdout
    assert first.stdout.splitlines()[1:] == second.stdout.splitlines()[1:]
    assert list(cache.iterdir()) == [path]


def modes(entry):
    return stat.S_IMODE(entry.parent.stat().st_mode), stat.S_IMODE(entry.stat().st_mode)


def test_only_the_owner_may_write_and_only_roots_cache_is_for_all_to_read(cache):
    _, path = compile_once(cache, preexec_fn=lambda: os.umask(0))
    assert modes(path) == ((0o755, 0o644) if os.geteuid() == 0 else (0o700, 0o600))


def test_entry_is_a_cubin_then_the_log(cache):
    data = compile_once(cache)[1].read_bytes()
    cubin_bytes, log_bytes = struct.unpack("<QQ", data[-TRAILER_BYTES:-32])
    assert data.startswith(b"\x7fELF")
    assert data[cubin_bytes:].startswith(b"ptxas")
    assert cubin_bytes + log_bytes + TRAILER_BYTES == len(data)


def test_hash_is_sha256(cache):
    texts = [("abcdefghi" * 30)[:length] for length in (0, 1, 55, 56, 63, 64, 65, 119, 120, 260)]
    for text in texts:
        assert probe(cache, "hash", unused=text).stdout.strip() == hashlib.sha256(text.encode()).hexdigest()


def test_a_hit_does_not_open_nvrtc(cache):
    opened = [f"calling init: {nvrtc_file()}" in probe(cache, env={"LD_DEBUG": "libs"}).stderr for _ in range(2)]
    assert opened == [True, False]


@pytest.mark.parametrize(
    ("variables", "folder"),
    [
        ({"REGARD_CACHE_DIR": "own", "XDG_CACHE_HOME": "xdg", "HOME": "home"}, "own"),
        ({"XDG_CACHE_HOME": "xdg", "HOME": "home"}, "xdg/regard"),
        ({"HOME": "home"}, "home/.cache/regard"),
    ],
)
def test_choice_of_folder(tmp_path, variables, folder):
    env = {"REGARD_CACHE_DIR": "", "XDG_CACHE_HOME": None} | {name: tmp_path / at for name, at in variables.items()}
    assert compile_once(None, env=env)[1].parent == tmp_path / folder


@pytest.mark.parametrize(
    "change",
    [
        {"value": 1},
        {"target": 80},
        {"inner": "#define INNER 2"},
        {"outer": '#include "parts/inner.h"\n/* a comment */'},
        {"main": 'extern "C" __global__ void kernel() {}'},
    ],
    ids=lambda change: next(iter(change)),
)
def test_key_follows_what_the_kernel_depends_on(cache, change):
    _, before = compile_once(cache)
    cached, after = compile_once(cache, **change)
    assert not cached
    assert after.suffixes[-2] != before.suffixes[-2]


def test_key_ignores_a_file_that_is_not_included(cache):
    _, path = compile_once(cache)
    assert compile_once(cache, unused="#define UNUSED 2") == (True, path)


def test_key_covers_an_include_that_it_cannot_follow(cache):
    outer = '#define FILE "parts/inner.h"\n#include FILE'
    compile_once(cache, outer=outer)
    assert not compile_once(cache, outer=outer, inner="#define INNER 2")[0]


def copy_nvrtc(folder):
    """The copy is off the loader's path, as pip's is."""
    folder.mkdir()
    for builtins in nvrtc_file().parent.glob("libnvrtc-builtins.so.*"):
        shutil.copy(builtins, folder)
    return Path(shutil.copy(nvrtc_file(), folder / "libnvrtc.so.13"))


def test_key_follows_the_compiler_and_a_private_folder_has_its_builtins(cache, tmp_path):
    copy = copy_nvrtc(tmp_path / "lib")
    settings = {"folder": copy.parent, "env": {"REGARD_NVRTC": None, "LD_DEBUG": "libs"}}
    result = probe(cache, **settings)
    assert not entries(result)[0][0]
    assert f"calling init: {copy.parent}/libnvrtc-builtins" in result.stderr
    assert compile_once(cache, **settings)[0]
    before = copy.stat()
    for last_byte in (b"a", b"b"):  # another size, and then other contents of the same size and time
        with copy.open("r+b") as file:
            os.pwrite(file.fileno(), last_byte, before.st_size)
        os.utime(copy, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert not compile_once(cache, **settings)[0]
    copy.unlink()


@pytest.fixture
def image():
    """A folder that every user can reach, with NVRTC, the probe and a cache that is filled."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        shutil.copy(PROBE, folder)
        os.utime(copy_nvrtc(folder / "lib"), ns=(0, 1_500_000_000_123_456_789))
        assert not compile_in(folder, umask=0o022)[0]
        yield folder


def compile_in(image, cache="cache", **options):
    env = {"REGARD_NVRTC": image / "lib/libnvrtc.so.13", "REGARD_CACHE_DIR": image / cache}
    [entry] = entries(run(image / "probe", "compile", env=env, **options))
    return entry


def test_cache_serves_after_tar_and_after_a_move(image):
    archive = subprocess.run(["tar", "--format=gnu", "-C", image, "-c", "."], capture_output=True, check=True).stdout
    subprocess.run(["tar", "-C", image, "-x"], input=archive, check=True)
    assert (image / "lib/libnvrtc.so.13").stat().st_mtime_ns % 10**9 == 0
    assert compile_in(image)[0]
    assert compile_once(image / "cache")[0]  # with the NVRTC that was copied, whose path and time differ


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
def test_roots_cache_serves_every_user_and_no_other_users_does(image):
    user = {"user": 12345, "group": 12345, "extra_groups": [], "umask": 0}
    cached, path = compile_in(image, **user)
    assert cached

    for place, mode in ((path, 0o664), (path, 0o646), (path.parent, 0o775), (path.parent, 0o757)):
        before = place.stat().st_mode
        place.chmod(mode)
        assert compile_in(image, **user) == (False, None)
        place.chmod(before)
    for place in (path, path.parent):
        os.chown(place, 54321, -1)
        assert compile_in(image, **user) == (False, None)
        os.chown(place, 0, -1)
    assert compile_in(image, **user) == (True, path)

    (image / "home").mkdir()
    os.chown(image / "home", 12345, -1)
    assert modes(compile_in(image, "home/cache", **user)[1]) == (0o700, 0o600)


def flip(data, at):
    changed = bytearray(data)
    changed[at] ^= 1
    return bytes(changed)


DAMAGE = {
    "empty": lambda data: b"",
    "half": lambda data: data[: len(data) // 2],
    "last byte lost": lambda data: data[:-1],
    "byte added": lambda data: data + b"\0",
    "zeros": lambda data: bytes(len(data)),
    "cubin": lambda data: flip(data, 1000),
    "log": lambda data: flip(data, -TRAILER_BYTES - 1),
    "cubin size": lambda data: flip(data, -TRAILER_BYTES),
    "huge cubin size": lambda data: flip(data, -TRAILER_BYTES + 7),
    "log size": lambda data: flip(data, -TRAILER_BYTES + 8),
    "checksum": lambda data: flip(data, -1),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_entry_is_rebuilt(cache, damage):
    _, path = compile_once(cache)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert compile_once(cache) == (False, path)
    assert compile_once(cache) == (True, path)


def test_entry_of_another_key_is_rebuilt(cache):
    _, path = compile_once(cache)
    compile_once(cache, value=1)[1].rename(path)
    assert compile_once(cache) == (False, path)


def test_entry_that_others_may_write_is_rebuilt(cache):
    _, path = compile_once(cache)
    path.chmod(0o666)
    assert compile_once(cache) == (False, path)
    assert compile_once(cache) == (True, path)


def test_folder_that_others_may_write_is_not_used(cache):
    compile_once(cache)
    cache.chmod(0o777)
    assert compile_once(cache) == (False, None)
    assert "other users may write" in probe(cache, "system").stdout


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_folder_of_another_user_is_not_used(cache):
    compile_once(cache)
    os.chown(cache, 12345, -1)
    assert compile_once(cache) == (False, None)
    assert "belongs to another user" in probe(cache, "system").stdout


def obey_permissions():
    """Root ignores them, unless it gives up CAP_DAC_OVERRIDE. For other users this does nothing."""
    drop_capability, dac_override = 24, 1
    ctypes.CDLL(None).prctl(drop_capability, dac_override, 0, 0, 0)


def test_read_only_cache_is_read_and_costs_only_time(cache):
    _, path = compile_once(cache)
    cache.chmod(0o500)
    assert compile_once(cache, preexec_fn=obey_permissions) == (True, path)
    assert compile_once(cache, preexec_fn=obey_permissions, value=1) == (False, None)
    assert compile_once(cache / "below", preexec_fn=obey_permissions) == (False, None)
    cache.chmod(0o700)


def test_full_disk_leaves_nothing_behind(cache):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    assert compile_once(cache, preexec_fn=limit_files) == (False, None)
    assert not list(cache.iterdir())


def test_processes_and_threads_compile_each_program_once(cache):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda distinct: probe(cache, threads=4, distinct=distinct), [0, 1, 0, 1]))
    found = [entry for result in results for entry in entries(result)]
    compiled = sorted(path for cached, path in found if not cached)
    assert len(found) == 16
    assert len(compiled) == 4
    assert compiled == sorted(cache.iterdir())


def test_a_lock_holds_up_only_its_own_program(cache):
    _, path = compile_once(cache)
    path.unlink()
    with ThreadPoolExecutor(1) as pool:
        with path.with_name(path.name + ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            waiting = pool.submit(compile_once, cache)
            assert not compile_once(cache, value=1)[0]
            assert not wait([waiting], timeout=0.3).done
        assert waiting.result() == (False, path)  # the holder left its lock file and no entry, as if it had died


def test_prefetched_programs_compile_at_once(cache):
    """While the first and the last are held up, the one between them is built."""
    first, middle, last = (compile_once(cache, value=value)[1] for value in range(3))
    for path in (first, middle, last):
        path.unlink()
    with ThreadPoolExecutor(1) as pool:
        with open(f"{first}.lock", "w") as one, open(f"{last}.lock", "w") as other:
            fcntl.flock(one, fcntl.LOCK_EX)
            fcntl.flock(other, fcntl.LOCK_EX)
            loading = pool.submit(mock_load, cache, prefetch=3)
            deadline = time.monotonic() + 30
            while not middle.exists() and time.monotonic() < deadline:
                time.sleep(0.05)
            assert list(cache.glob("*.cubin")) == [middle] and not loading.done()
        assert loading.result().returncode == 0
    assert set(cache.iterdir()) == {first, middle, last}


def test_a_load_reports_what_failed_in_a_prefetch(cache):
    result = mock_load(cache, prefetch=3, inner="#error broken on purpose")
    assert result.returncode == 3 and "broken on purpose" in result.stderr


def test_failed_compilation_gives_the_log_and_stores_nothing(cache):
    result = probe(cache, inner="#error the reason")
    assert result.returncode == 3
    assert "probe.0 for sm_90" in result.stderr
    assert "the reason" in result.stderr
    assert not list(cache.iterdir())


def test_long_log_keeps_the_report_of_ptxas(cache):
    result = probe(cache, inner="#define INNER 1\n" + "#warning a long and tedious warning\n" * 200)
    assert "registers" in result.stdout


@pytest.mark.parametrize("target", TARGETS)
def test_each_target_compiles_without_a_gpu(cache, target):
    skip_if_nvrtc_lacks(target, cache)
    result = probe(cache, target=target, inner=f"#define INNER 1\nstatic_assert(TARGET == {target});")
    suffix = "a" if target in (90, 100, 103, 107) else ""
    assert f"for 'sm_{target}{suffix}'" in result.stdout
