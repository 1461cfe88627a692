import numpy as np
import pytest
import torch
from scipy import ndimage

from oddlens import Evidence
from oddlens.errors import InputError
from oddlens.refine import Dilation, GroundPrior


def test_dilation_equals_scipys():
    score = torch.randn(2, 9, 13)
    assert np.array_equal(Dilation(2)(score, None, None), ndimage.maximum_filter(score, (1, 5, 5)))


def test_the_ground_prior_lifts_what_stands_on_the_ground():
    logits = torch.zeros(1, 3, 12, 9)
    logits[:, 0], logits[0, 2, 8, 4] = 30, 60
    expected = torch.zeros(1, 12, 9)
    expected[:, 5:9, 3:6] = 2
    evidence, step = Evidence(logits, logits), GroundPrior(road=1, pavement=2, reach=3, weight=2)
    torch.testing.assert_close(step(torch.ones(1, 12, 9), evidence, None), 1 + expected)
    with pytest.raises(InputError, match="3 is not its ground"):
        GroundPrior(road=3)(expected, evidence, None)
