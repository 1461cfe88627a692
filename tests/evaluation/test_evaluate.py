from dataclasses import replace

import h5py
import numpy as np
import pytest
import torch
from evaluation_toys import CLASSES, arrays, classifier, fitted, oracle, scenes, segmenter, write_scenes
from PIL import Image
from sklearn.metrics import jaccard_score

from oddlens import Monitor
from oddlens.data.splits import Boxes, Entry, Split
from oddlens.decisions import Signs
from oddlens.errors import InputError, ModelError
from oddlens.evaluation import evaluate, with_scores, write_submission
from oddlens.evidence import UNKNOWN, VOID
from oddlens.metrics.objects import ObjectMatches, match_objects
from oddlens.result import Result
from oddlens.watcher import Watcher, peaks


@pytest.fixture(scope="module")
def monitor():
    return fitted()


def agrees(entry, expected):
    assert {key: entry[key] for key in expected} == pytest.approx(expected, abs=1e-5)


def test_pixels_equal_scikit_learns_from_one_pass(monitor):
    data, seen = scenes(7), []
    with monitor.model.register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0]))):
        found = evaluate(monitor, data)
    assert sum(seen) == len(data)
    images, labels = arrays(data)
    result = monitor(images)
    for name, score in result.scores.items():
        agrees(found.scores[name], oracle(score[labels >= 0], score[labels == UNKNOWN]))
        low, high = found.scores[name]["intervals"]["ap"]
        assert low < found.scores[name]["ap"] < high
    iou = jaccard_score(labels[labels >= 0], result.prediction[labels >= 0], average="macro")
    assert found.scores["msp"]["miou"] == pytest.approx(iou)
    assert found.results["sets"] == {"scenes": {"frames": 7, "frames_with_unknowns": 7, "unknown": "grey squares"}}


def test_normals_of_one_set_meet_the_unknowns_of_each_other(monitor):
    normal, others = scenes(4, unknown=False), [scenes(3, 1, "odd"), scenes(2, 2, "odd", size=(14, 20))]
    found = evaluate(monitor, normal, others).scores["hybrid"]
    images, labels = arrays(normal)
    normals = monitor(images).score[labels >= 0]
    expected = [oracle(normals, monitor(images).score[labels == UNKNOWN]) for images, labels in map(arrays, others)]
    assert list(found["sets"]) == ["odd", "odd (3)"]
    for entry, own in zip(found["sets"].values(), expected, strict=True):
        agrees(entry, own)
    agrees(found, {key: np.mean([own[key] for own in expected]) for key in expected[0]})


def test_conditions_halve_the_frames_by_brightness(monitor):
    data = scenes(8)
    images, labels = arrays(data)
    dark = (images @ [0.299, 0.587, 0.114]).mean((1, 2)).argsort()[:4]
    score = monitor(images[dark]).score
    expected = oracle(score[labels[dark] >= 0], score[labels[dark] == UNKNOWN])
    found = evaluate(monitor, data).scores["hybrid"]["sets"]["scenes"]["conditions"]["low_light"]
    assert found == pytest.approx({key: expected[key] for key in found}, abs=1e-5)


def test_classes_that_the_model_lacks_are_unknown_and_stay_out_of_a_fit():
    model, data = segmenter(), scenes(3, unknown=False)
    model[3] = torch.nn.Conv2d(8, 2, 1)
    monitor = with_scores(Monitor(model, "msp", class_names=("green", "red")), ["sml"], data)
    found = evaluate(monitor, data)
    labels = arrays(data)[1]
    assert len(monitor.sample) == np.isin(labels, [0, 1]).sum()
    assert found.scores["sml"]["sets"]["scenes"]["unknown_count"] == (labels == 2).sum()
    assert found.results["sets"]["scenes"]["unknown"].endswith("held out: blue")


def test_the_sweep_repeats_the_hybrid_at_its_own_settings(monitor):
    found = evaluate(monitor, scenes(4))
    (row,) = (row for row in found.results["sweep"] if (row["rank"], row["alpha"]) == (4, 0.6))
    assert row["auroc"] == pytest.approx(found.scores["hybrid"]["auroc"], abs=1e-4)
    assert {row["rank"] for row in found.results["sweep"]} == {2, 4}


def test_the_worst_mistakes_are_the_worst(monitor):
    data = scenes(9)
    images, labels = arrays(data)
    score, found = monitor(images).score.numpy(), evaluate(monitor, data)
    lowest = np.argsort([own[mask == UNKNOWN].mean() for own, mask in zip(score, labels, strict=True)])
    highest = np.argsort([-own[mask >= 0].max() for own, mask in zip(score, labels, strict=True)])
    assert [view.name for view in found.misses] == [f"scenes/{number}.png" for number in lowest[:4]]
    assert [view.name for view in found.false_alarms] == [f"scenes/{number}.png" for number in highest[:4]]


def test_a_segmenter_is_judged_by_its_peaks_where_masks_are_lacking():
    monitor = fitted().calibrate(scenes(20, 5, unknown=False), 0.1)
    normal, odd = scenes(5, unknown=False), scenes(4, 1)
    bare = [
        Split(name, [replace(e, labels=None) for e in split.entries]) for name, split in (("a", normal), ("b", odd))
    ]
    found = evaluate(monitor, *bare)
    results = [monitor(arrays(split)[0]) for split in (normal, odd)]
    agrees(found.scores["hybrid"], oracle(*(result.score.amax((1, 2)) for result in results)))
    assert found.results["level"] == "images"
    assert found.results["alarms"]["unknown"] == {"frames": 4, "alarms": int(results[1].alarm.sum())}


def test_a_classifier_on_an_openood_list_and_a_folder(tmp_path):
    images = np.random.default_rng(0).integers(0, 255, (14, 1, 1, 3), np.uint8).repeat(8, 1).repeat(8, 2)
    (tmp_path / "far").mkdir()
    for number, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / ("far" if number >= 11 else "") / f"{number}.png")
    labels = [0, 1, 2, 0, 1, 2, 0, 1, -1, -1, -1]
    (tmp_path / "list.txt").write_text("".join(f"{n}.png {label}\n" for n, label in enumerate(labels)))
    monitor = Monitor(classifier(), "energy", class_names=CLASSES)
    found, result = evaluate(monitor, tmp_path / "list.txt", tmp_path / "far"), monitor(images)
    agrees(found.scores["energy"]["sets"]["list"], oracle(result.score[:8], result.score[8:11]))
    agrees(found.scores["energy"]["sets"]["far"], oracle(result.score[:8], result.score[11:]))
    assert found.scores["energy"]["accuracy"] == np.mean(result.prediction[:8].numpy() == labels[:8])
    assert "matched by position" in found.results["notes"][0]


class Spotter(Watcher):
    """Stands for an exported detector: no model, evidence or logits. Each red value of its top row is a box's score."""

    task = "boxes"
    class_names = ("cat", "dog")

    def respond(self, pictures):
        places = [row.nonzero()[:, 0] for row in pictures[:, 0, :, 0]]
        scores = [picture[0, own, 0].float() for picture, own in zip(pictures, places, strict=True)]
        corners = [own[:, None] * torch.tensor([1.0, 0, 1, 0]) + torch.tensor([0, 0, 1, 1]) for own in places]
        boxes = [{"boxes": own, "labels": own[:, 1].long(), "scores": own[:, 3]} for own in corners]
        return Result({"red": scores}, boxes, None, None, Signs(*[peaks(scores)] * 3), scores)


def spotted(name, rows, classes):
    """Every picture has a true box on each of its first two pixels."""
    truth = Boxes(np.array([[0, 0, 1, 1], [1, 0, 2, 1]], np.float32), np.array([0, 2]), np.zeros(2, bool))
    images = np.array(rows, np.uint8)[:, None, :, None].repeat(5, 1).repeat(3, 3)
    return Split(name, [Entry(str(n), image, truth) for n, image in enumerate(images)], "boxes", classes)


def test_detections_on_unknown_pictures_and_on_unknown_objects():
    data = spotted("known", [[10, 35, 0], [0, 0, 0], [30, 0, 40]], ("cat", "dog", "yak"))
    other = spotted("other", [[20, 50, 60], [0, 0, 0], [5, 0, 0]], ("a", "b", "c"))
    found = evaluate(Spotter(), data, other).scores["red"]
    agrees(found["sets"]["known"], oracle([10, 30, 40], [35]))
    agrees(found["sets"]["other"], oracle([10, 30, 40], [20, 50, 60, 5]))
    assert 0.3 < found["map50"] < 2 / 3 + 0.01 and "intervals" not in found
    with pytest.raises(InputError, match="other has no unknown detections"):
        evaluate(Spotter(), data, other[1:2])


def test_object_metrics_cut_at_the_best_pixel_f1(monitor):
    data = scenes(3, size=(24, 32))
    for entry in data.entries:
        entry.image[12:21, 5:14], entry.labels[12:21, 5:14] = 110, UNKNOWN
    images, labels = arrays(data)
    score = monitor(images).scores["msp"].numpy()
    values, is_ood = score[labels != VOID], labels[labels != VOID] == UNKNOWN
    best = max(values[is_ood], key=lambda t: (is_ood & (values >= t)).sum() / (is_ood.sum() + (values >= t).sum()))
    matches = sum(
        (match_objects(s >= best, m, "obstacle") for s, m in zip(score, labels, strict=True)), ObjectMatches()
    )
    assert matches.summary()["siou"] > 0
    agrees(evaluate(monitor, data, track="obstacle").scores["msp"], matches.summary())


def test_a_submission_holds_every_photo(monitor, tmp_path):
    data = write_scenes(tmp_path / "track", scenes(2))
    (data / "labels/1.png").unlink()
    folder = write_submission(monitor, data, tmp_path, "ours", "obstacle")
    assert folder == tmp_path / "anomaly_p/ours/ObstacleTrack-all"
    with h5py.File(folder / "1.hdf5") as file:
        assert file["value"].dtype == np.float16
        assert np.allclose(file["value"], monitor(data / "images/1.png").score[0], rtol=1e-3)
    for method, message in (("ours", "already exists"), ("../up", "becomes a folder")):
        with pytest.raises(InputError, match=message):
            write_submission(monitor, data, tmp_path, method, "obstacle")


def test_scores_are_chosen_or_fitted_without_changing_the_monitor(monitor):
    assert list(evaluate(with_scores(monitor, ["energy", "hybrid"]), scenes(2)).scores) == ["energy", "hybrid"]
    with pytest.raises(InputError, match=r"knn has to be fitted.*--fit"):
        with_scores(monitor, ["knn"])
    images = arrays(scenes(1))[0]
    before = monitor(images).score
    assert not with_scores(monitor, (), scenes(2, 7))(images).score.equal(before)
    assert monitor(images).score.equal(before)


def relabelled(split, value):
    return replace(split, entries=[replace(e, labels=np.full_like(e.labels, value)) for e in split.entries])


@pytest.mark.parametrize(
    ("data", "unknown", "message"),
    [
        (scenes(2, unknown=False), (), "no unknown pixels"),
        (relabelled(scenes(2), UNKNOWN), (), "no normal pixels"),
        (relabelled(scenes(2), VOID), (), "no normal pixels"),
        (scenes(2), scenes(1, name="clean", unknown=False), "clean has no unknown pixels"),
        (scenes(2), scenes(0, name="empty"), "empty holds no pictures"),
        (Split("bare", scenes(1).entries), (), "has no labels"),
    ],
)
def test_undefined_metrics_name_the_cause(monitor, data, unknown, message):
    with pytest.raises(InputError, match=message):
        evaluate(monitor, data, unknown)


def test_nan_is_an_error_that_names_the_picture():
    monitor = fitted()
    monitor.model[3].bias.data[0] = torch.nan
    with pytest.raises(ModelError, match=r"scenes/0\.png.*NaN"):
        evaluate(monitor, scenes(1))


def test_one_unknown_pixel_counts_once_under_a_strided_model():
    data = scenes(1, unknown=False)
    data.entries[0].labels[5, 5] = UNKNOWN
    found = evaluate(Monitor(torch.nn.Conv2d(3, 3, 4, 4), "energy"), data).scores["energy"]["sets"]["scenes"]
    assert (found["unknown_count"], found["normal_count"]) == (1, 11 * 16 - 1)
