"""The gallery's pictures are those of its code."""

import pytest
import torch


def test_each_picture_is_up_to_date():
    """Another processor may round a shade the other way."""
    gallery = pytest.importorskip("tests.docs.gallery")
    drawn = dict(gallery.pictures())
    assert set(drawn) == set(gallery.FOLDER.iterdir())
    for path, levels in drawn.items():
        with gallery.Image.open(path) as image:
            stored = torch.tensor(list(image.tobytes())).view(levels.shape)
        assert (stored - levels).abs().max() <= 1 and torch.equal(stored == 0, levels == 0), path.name
