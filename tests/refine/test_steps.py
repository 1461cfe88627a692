"""Each refinement step against a plain NumPy or SciPy rendering."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from scipy.special import softmax
from sklearn.metrics.pairwise import cosine_similarity

from oddlens import Evidence
from oddlens.errors import InputError
from oddlens.refine import STEPS, AveragePool, CompactCRF, Context, FeatureSmoothing, GaussianSmoothing
from oddlens.refine import GuidedUpsampling as Guided


def scene(height=7, width=9, stride=6):
    features = torch.randn(2, 5, height, width)
    return (
        torch.randn(2, height, width),
        Evidence(features, features),
        torch.rand(2, 3, stride * height, stride * width),
    )


@pytest.mark.parametrize(
    ("step", "oracle"),
    [
        (AveragePool(3), lambda maps: ndimage.uniform_filter(maps, (1, 3, 3), mode="constant")),
        (
            GaussianSmoothing(1.5),
            lambda maps: ndimage.gaussian_filter(maps, (0, 1.5, 1.5), mode="constant", truncate=3),
        ),
    ],
)
def test_blurs_average_over_the_cells_that_exist(step, oracle):
    score, evidence, image = scene()
    expected = oracle(score.numpy()) / oracle(np.ones(score.shape))
    np.testing.assert_allclose(step(score, evidence, image), expected, atol=1e-5)


def test_coarsening_averages_only_what_is_too_fine():
    score = torch.randn(2, 3, 12)
    torch.testing.assert_close(STEPS["coarse"](4)(score, None, None), score.unflatten(2, (4, 3)).mean(3))


def test_feature_smoothing_averages_over_look_alikes():
    score, evidence, image = scene()
    smoothed = FeatureSmoothing(0.2, rounds=2)(score, evidence, image)
    for own, features, found in zip(score, evidence.features, smoothed, strict=True):
        weights = softmax(cosine_similarity(features.flatten(1).T) / 0.2, axis=1)
        np.testing.assert_allclose(found.flatten(), weights @ weights @ own.flatten().numpy(), atol=1e-5)


def test_guided_upsampling_is_a_joint_bilateral_filter():
    score, evidence, image = scene(stride=2)
    found, colours = Guided(stride=1, colour=0.3)(score, evidence, image)[0], image[0].numpy()
    cells = colours.reshape(3, 7, 2, 9, 2).mean((2, 4))
    for row, column in [(4, 5), (7, 8), (9, 12)]:
        down, across = np.mgrid[row // 2 - 2 : row // 2 + 3, column // 2 - 2 : column // 2 + 3]
        apart = (down + 0.5 - (row + 0.5) / 2) ** 2 + (across + 0.5 - (column + 0.5) / 2) ** 2
        unlike = ((cells[:, down, across] - colours[:, row, column, None, None]) ** 2).sum(0)
        weights = np.exp(-apart / (2 * 1.2**2) - unlike / (2 * 0.3**2))
        assert found[row, column] == pytest.approx(np.average(score[0, down, across], weights=weights), abs=1e-5)


def test_the_crf_smooths_within_a_surface_and_stops_at_its_edge():
    image = (torch.arange(24) >= 12).float().expand(1, 3, 16, 24)
    noisy = 5 * image[:, 0] + torch.randn(1, 16, 24)
    error = CompactCRF()(noisy, None, image) - 5 * image[:, 0]
    assert error.std() < 0.3 and error[..., 11:13].abs().max() < 1


@pytest.mark.parametrize("name", [name for name in STEPS if name != "ground"])
@pytest.mark.parametrize("grid", [(1, 1), (2, 60)])
def test_a_level_map_stays_level_on_any_grid(name, grid):
    score, evidence, image = scene(*grid)
    refined = STEPS[name]()(torch.full_like(score, 3), evidence, image)
    torch.testing.assert_close(refined, torch.full_like(refined, 3))


def test_context_says_what_it_needs():
    with pytest.raises(InputError, match="attention"):
        Context(5, 5, 2)(*scene())
