"""The dropout mask of docs/reference/dropout.md, on int64 tensors that hold 32-bit words."""

import torch

WORD = 0xFFFFFFFF


def philox(counter, key):
    """Philox4x32-10, on numbers or on tensors that broadcast. A product may wrap, which leaves its 64 bits right."""
    (x, y, z, w), (low, high) = counter, key
    for _ in range(10):
        first, second = x * 0xD2511F53, z * 0xCD9E8D57
        x, y, z, w = (second >> 32 ^ y ^ low) & WORD, second & WORD, (first >> 32 ^ w ^ high) & WORD, first & WORD
        low, high = (low + 0x9E3779B9) & WORD, (high + 0xBB67AE85) & WORD
    return x, y, z, w


def patch_origins(positions, device):
    """[block of 16, pair]: the positions whose bits 0 and 3 are clear, in the blocks that cover the range."""
    blocks = torch.arange(positions.start // 16 * 16, positions.stop, 16, device=device)
    return blocks[:, None] + torch.arange(0, 8, 2, device=device)


def kept(p, seed, offset, sequences, heads, rows, keys):
    """[sequence, head, row, key]: whether each score is kept. `rows` and `keys` are ranges."""
    device, threshold = sequences.device, int(p * 2**32)
    key = philox((offset & WORD, offset >> 32, 0, 0), (seed & WORD, seed >> 32))[:2]
    counter = (
        patch_origins(keys, device),
        patch_origins(rows, device)[:, :, None, None],
        torch.arange(heads, device=device).view(-1, 1, 1, 1, 1),
        sequences.view(-1, 1, 1, 1, 1, 1),
    )
    x, y, z, w = philox(counter, key)
    least = (threshold >> 24) + (x ^ y ^ z ^ w < (threshold << 8 & WORD))
    draws = torch.stack([x, y, z, w], -1)[..., None] >> torch.arange(0, 32, 8, device=device) & 255
    keep = (draws >= least[..., None, None]).view(*x.shape, 2, 2, 2, 2)
    # From (row block, row pair, key block, key pair, row bit 3, key bit 3, row bit 0, key bit 0) to rows and keys.
    keep = keep.permute(0, 1, 2, 6, 3, 8, 4, 7, 5, 9).flatten(6).flatten(2, 5)
    return keep.narrow(2, rows.start % 16, len(rows)).narrow(3, keys.start % 16, len(keys))
