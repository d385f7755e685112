import itertools
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from regard import distributed
from regard.distributed._schedule import Schedule, chunks_of


@pytest.mark.parametrize(("ranks", "device"), [(2, "cpu"), (4, "cpu"), pytest.param(1, "cuda", marks=pytest.mark.gpu)])
def test_under_torchrun(ranks, device):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    command += [
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "-m",
        "tests.integrations.distributed_job",
        device,
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    root = Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("passed") == ranks


def band(rows, columns, left, right):
    ahead = columns - rows[:, None]
    return (ahead >= -(10**6 if left is None else left)) & (ahead <= (10**6 if right is None else right))


@pytest.mark.parametrize(("ranks", "chunk"), [(1, 3), (2, 1), (3, 4), (4, 5)])
def test_blocks_cover_the_band_once_and_only_reached_keys_travel(ranks, chunk):
    places = [np.concatenate([np.arange(chunk) + c * chunk for c in chunks_of(r, ranks)]) for r in range(ranks)]
    for left, right in itertools.product([None, 0, 1, 3, 4, 5, 6, 13], repeat=2):
        schedule, work = Schedule(ranks, chunk, left, right), [0] * ranks
        for reader, owner in itertools.product(range(ranks), repeat=2):
            expected = band(places[reader], places[owner], left, right)
            covered, sent, diagonal = np.zeros(expected.shape, int), np.zeros(2 * chunk, int), np.zeros(2 * chunk, int)
            for parcel in schedule.parcels(reader, owner):
                sent[parcel.tokens] += 1
                for block in parcel.blocks:
                    part = covered[block.queries, parcel.tokens][:, block.keys]
                    visible = band(*map(np.arange, part.shape), *block.window)
                    assert visible.any(1).all()
                    part += visible
                    diagonal[block.queries] += block.diagonal
            assert (covered == expected).all()
            assert (sent == expected.any(0)).all()
            assert (diagonal == (reader == owner)).all()
            work[reader] += covered.sum()
        if (left, right) == (None, 0):
            assert len(set(work)) == 1


def test_without_a_process_group():
    with pytest.raises(ValueError, match="launch with torchrun"):
        distributed.shard(torch.zeros(1, 8))


def test_the_default_margin_is_a_sixteenth_of_a_gpu():
    with mock.patch.object(torch.cuda, "get_device_properties", return_value=mock.Mock(multi_processor_count=132)):
        assert [distributed._default_margin(torch.device(name)) for name in ("cuda", "cpu")] == [8, 0]
