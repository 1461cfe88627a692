import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset
from toys import RAW, classifier, frame, frames, segmenter, watching, write_clip, write_frames

import oddlens
from oddlens import Evidence, Preprocess, Sample
from oddlens.errors import InputError, NotFittedError

seeded = settings(derandomize=True, max_examples=40, deadline=None, database=None)


def test_every_form_of_the_same_pictures_gives_the_same_fit(tmp_path):
    pictures = frames(range(6))
    floats = torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2) / 255
    folder = write_frames(tmp_path / "all", pictures)
    sources = [
        str(folder),
        sorted(folder.iterdir()),
        [write_frames(tmp_path / "a", pictures[:2]), write_frames(tmp_path / "b", pictures[2:])],
        [Image.fromarray(each) for each in pictures],
        np.stack(pictures),
        iter(floats.split(4)),
        TensorDataset(floats),
        DataLoader(TensorDataset(floats), 4),
        [{"pixel_values": batch} for batch in floats.split(5)],
    ]

    def score(source):
        return oddlens.Monitor(segmenter(), "hybrid", preprocess=RAW, sample_size=500).fit(source)(frame(9)).score

    assert score(pictures).equal(score(pictures))
    for source in sources:
        torch.testing.assert_close(score(source), score(pictures), atol=0.01, rtol=0)


def test_fits_on_a_video(tmp_path):
    monitor = oddlens.Monitor(segmenter(4), "mahalanobis").fit(write_clip(tmp_path / "a.mp4", frames(range(5))))
    assert len(monitor.sample) == 5 * 12 * 16


@pytest.mark.parametrize("void", [255, -1, -100])
def test_void_pixels_stay_out_of_the_fit(void):
    images, labels = torch.rand(2, 3, 16, 16), torch.zeros(2, 16, 16, dtype=torch.long)
    images[:, :, :5], labels[:, :5] = 100, void
    monitor = oddlens.Monitor(segmenter(4), "energy").fit([(images, labels)])
    assert len(monitor.sample) == 2 * 2 * 4
    assert monitor.sample.evidence.features.abs().max() < 0.99


def test_several_scores_share_one_forward_pass():
    model, calls = segmenter(), []
    monitor = oddlens.Monitor(model, ["hybrid", "msp", "knn"]).fit(frames(range(2)))
    model.register_forward_hook(lambda *_: calls.append(1))
    result = monitor(frame())
    assert len(calls) == 1 and list(result.scores) == ["hybrid", "msp", "knn"]
    assert result.score.equal(oddlens.Monitor(model, "hybrid").fit(frames(range(2)))(frame()).score)
    assert result.alarm is None and not result.score.requires_grad


@pytest.mark.parametrize("make", [segmenter, classifier])
def test_the_default_score_finds_the_unknown(make):
    monitor = oddlens.Monitor(make()).fit(frames(range(30))).calibrate(frames(range(30, 70)))
    assert monitor(frame(99, square=(10, 10, 40, 40))).alarm.tolist() == [True]
    assert monitor(frames(range(100, 140))).alarm.sum() <= 6


def test_mixed_sizes_give_a_map_for_each():
    result = watching()([frame(1, (9, 7)), frame(2, (20, 30), square=(0, 0, 5, 5))])
    assert [tuple(each.shape) for each in result.score] == [(9, 7), (20, 30)]
    assert result.alarm.tolist() == [False, True]


@pytest.mark.parametrize("level", [0, 120, 255])
def test_a_covered_lens_is_never_all_clear(level):
    result = watching()(np.full((48, 64, 3), level, np.uint8))
    assert result.alarm.item() and result.unfamiliar.item()


def test_an_object_has_its_box_area_peak_and_mistaken_class():
    monitor = watching(class_names=["a", "b", "c"])
    picture = frame(1, square=(5, 6, 15, 10))
    picture[30:40, 50:52] = (0, 255, 0)
    result = monitor(picture)
    found = sorted(monitor.objects(result)[0], key=lambda each: each.box)
    assert [(each.box, each.area) for each in found] == [((5, 6, 15, 10), 40), ((50, 30, 52, 40), 20)]
    assert found[0].peak == pytest.approx(result.score[0, 7, 7].item())
    assert found[0].mistaken_for == "abc"[result.prediction[0, 7, 7]]
    assert not result.unfamiliar.item()


def test_a_region_silences_what_lies_outside_it():
    monitor = watching()
    monitor.watch_region(np.array([[0, 255]]))
    result = monitor([frame(1, square=(5, 5, 15, 15)), frame(1, square=(45, 5, 55, 15))])
    assert result.alarm.tolist() == [False, True]


def test_refitting_drops_the_threshold():
    assert watching().fit(frames(range(2)))(frame()).alarm is None


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: oddlens.Monitor(segmenter())(frame()), NotFittedError, "call fit"),
        (lambda: oddlens.Monitor(segmenter(), "hybrid").calibrate(frames(range(20))), NotFittedError, "call fit"),
        (lambda: oddlens.Monitor(segmenter()).save("unused"), NotFittedError, "call fit"),
        (lambda: oddlens.Monitor(segmenter()).fit([]), InputError, "no images"),
        (lambda: watching()([]), InputError, "No images"),
        (lambda: watching()(frame() / 255), InputError, "float64 images of shape"),
        (lambda: watching().calibrate(frames(range(20)), 5), InputError, "between 0 and 1"),
    ],
)
def test_misuse_is_named(call, error, cause):
    with pytest.raises(error, match=cause):
        call()


@seeded
@given(st.lists(st.integers(0, 3), min_size=2, max_size=30), st.integers(2, 60), st.randoms(use_true_random=False))
def test_any_shards_in_any_order_merge_into_one_sample(owners, capacity, random):
    values = torch.arange(len(owners) * 6.0).reshape(-1, 1, 2, 3)
    evidence, whole, shards = Evidence(values, values), Sample(capacity), [Sample(capacity) for _ in range(4)]
    whole.add(evidence, range(len(owners)))
    for image in random.sample(range(len(owners)), len(owners)):
        shards[owners[image]].add(evidence[image : image + 1], [image])
    for shard in shards[1:]:
        shards[0].merge(shard)
    assert shards[0].evidence.features.equal(whole.evidence.features)
    assert len(whole.evidence.features.unique()) == min(capacity, values.numel())


@seeded
@given(st.integers(1, 300), st.integers(1, 300), st.integers(40, 400), st.sampled_from([1, 14, 32]))
def test_input_sizes_keep_the_aspect_ratio_in_whole_multiples(height, width, span, multiple):
    size = Preprocess(span=span, multiple=multiple).input_size(height, width)
    shrink = min(1, span / (height + width))
    for ours, side in zip(size, (height, width), strict=True):
        assert ours % multiple == 0
        assert ours == pytest.approx(max(multiple, side * shrink), abs=multiple / 2 + 1)


@seeded
@given(st.integers(40, 120), st.integers(40, 120), st.floats(0, 1), st.floats(0, 1))
def test_a_box_lands_on_its_square_at_any_size(height, width, across, down):
    left, top = round(across * (width - 16)), round(down * (height - 16))
    square = (left, top, left + 16, top + 16)
    monitor = watching(segmenter(2), preprocess=Preprocess(size=(48, 64)))
    assert monitor.objects(monitor(frame(0, (height, width), square)))[0][0].box == pytest.approx(square, abs=5)
