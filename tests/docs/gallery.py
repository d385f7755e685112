"""Draws the pictures of docs/guide/gallery.md from the page's own code: python -m tests.docs.gallery"""

import inspect
import re

import matplotlib
import torch
from PIL import Image

import regard
from tests.docs.pages import ROOT, read, run_python

PAGE = "docs/guide/gallery.md"
FOLDER = ROOT / "docs/guide/gallery"
SHADES, ZOOM = 31, 3


def logits(name, function, heads, tokens):
    """Values that are one-hot make the output the weights."""
    places, ones = torch.arange(tokens) / 4, torch.ones(tokens)
    q = torch.stack([places, -ones], 1) * (name == "softcap")
    q, k, v = (
        x[None, :, None].expand(-1, -1, heads, -1) for x in (q, torch.stack([ones, places], 1), torch.eye(tokens))
    )
    is_score = len(inspect.signature(function).parameters) == 5
    given = (
        {"score": function} if is_score else {"mask": regard.Mask.from_function(function, None, None, tokens, tokens)}
    )
    weights, lse = regard.attention(q, k, v, scale=1.0, return_lse=True, **given)
    return (weights[0, :, 0].log() + lse[0, 0, :, None]).detach()


def shades(values):
    """0 where hidden, and else from 1 to SHADES."""
    seen = values[values.isfinite()]
    shares = (values - seen.min() + 1e-3) / (seen.max() - seen.min() + 1e-3) if seen.std() > 1e-3 else values * 0 + 1
    levels = torch.where(values.isfinite(), 1 + (shares * (SHADES - 1)).round(), 0)
    return levels.byte().repeat_interleave(ZOOM, 0).repeat_interleave(ZOOM, 1)


def pictures():
    names = run_python(PAGE)
    for name in re.findall(r'src="gallery/(\w+)\.png"', read(PAGE)):
        yield FOLDER / f"{name}.png", shades(logits(name, names[name], names["HEADS"], names["TOKENS"]))


if __name__ == "__main__":
    colours = matplotlib.colormaps["Blues"](torch.linspace(0.15, 1, SHADES).numpy(), bytes=True)[:, :3]
    FOLDER.mkdir(exist_ok=True)
    for path, levels in pictures():
        image = Image.fromarray(levels.numpy())
        image.putpalette([255, 255, 255, *colours.flatten().tolist()])
        image.save(path, optimize=True)
