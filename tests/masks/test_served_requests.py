"""Masks of a server's requests that broke other libraries, in 16 bits on each device."""

import pytest
import torch

import regard
from regard import Mask
from tests.masks.support import inputs, pairs_of, plain

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def check_step(device, seen, rows, keys, dims, page_size):
    """A packed q over shuffled pages, or with no page size over packed keys. Unused slots hold NaN."""
    batch, _, most_rows, most_keys = seen.shape
    rows, keys = torch.tensor(rows), torch.tensor(keys)
    q, k, _ = (x.detach().bfloat16() for x in inputs(batch, most_rows, most_keys, 4, 2, dims[0]))
    v = inputs(batch, most_rows, most_keys, 4, 2, dims[1])[2].detach().bfloat16()
    is_row, is_key = torch.arange(most_rows) < rows[:, None], torch.arange(most_keys) < keys[:, None]
    expected = plain(q, k, v, seen & is_key[:, None, None])[is_row]

    options = {"cu_seqlens_q": torch.cat([rows[:1] * 0, rows.cumsum(0)])}
    if page_size:
        order = torch.arange(batch * most_keys // page_size).flip(0)
        k, v = (x.where(is_key[..., None, None], torch.nan).view(-1, page_size, *x.shape[2:])[order] for x in (k, v))
        options |= {"page_table": order.view(batch, -1), "seqlens_kv": keys}
    else:
        k, v = k[is_key], v[is_key]
        options["cu_seqlens_kv"] = torch.cat([keys[:1] * 0, keys.cumsum(0)])
    options = {name: x.to(device, torch.int32) for name, x in options.items()}
    o = regard.attention(*(x.to(device) for x in (q[is_row], k, v)), mask=Mask.from_dense(seen.to(device)), **options)
    torch.testing.assert_close(o.cpu().float(), expected, rtol=2**-7, atol=2**-7)


@pytest.mark.parametrize("batch", [1, 2, 7, 12])
@pytest.mark.parametrize(("dims", "page_size"), [((192, 128), 0), ((128, 128), 1), ((128, 128), 6)])
def test_requests_that_fill_no_cell(device, batch, dims, page_size):
    seen = torch.rand(batch, 1, 37, 54, generator=torch.Generator().manual_seed(batch)) < 0.5
    check_step(device, seen, [37] * batch, [54] * batch, dims, page_size)


@pytest.mark.parametrize("dims", [(128, 128), (576, 512)])
def test_draft_trees_under_a_window_beside_a_chunk(device, dims):
    """The window counts from each node's depth. The last request is a chunk of a prompt."""
    prefix, depth = torch.tensor([150, 20, 60]), torch.tensor([0, 1, 1, 2, 2])
    ancestors = torch.eye(5, dtype=torch.bool)
    ancestors[:, 0] = ancestors[3, 1] = ancestors[4, 2] = True

    def fn(b, h, q, k):
        own, node = q.clamp(max=4), (k - prefix[b]).clamp(0, 4)
        position = torch.where(k < prefix[b], k, prefix[b] + depth[node])
        in_tree = ((k < prefix[b]) | ancestors[own, node]) & (prefix[b] + depth[own] - position < 64)
        return torch.where(b < 2, in_tree, (k <= prefix[b] + q) & (prefix[b] + q - k < 64))

    check_step(device, pairs_of(fn, 3, 1, 100, 160), [5, 5, 100], [155, 25, 160], dims, 16)
