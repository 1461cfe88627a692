import threading
import time

import numpy as np
import pytest
import torch
from model_zoo import faster_rcnn, lively, segformer
from torchvision.models.segmentation import lraspp_mobilenet_v3_large as lraspp
from toys import classifier, findings, frame, frames, own_unet, segmenter, watching, write_clip, write_frames

import oddlens
from oddlens.scanning import lanes
from oddlens.scanning.lanes import in_lanes


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def whereabouts(_, item):
    time.sleep(0.002 * (item % 3))
    return item, threading.get_ident(), torch.get_num_threads()


def test_lanes_keep_the_order_and_share_out_the_threads():
    items, workers, threads = zip(*in_lanes(watching(own_unet()), whereabouts, range(20), 4), strict=True)
    assert items == tuple(range(20)) and len(set(workers[1:])) > 1 and set(threads[1:]) == {1}
    later = []
    (thread := threading.Thread(target=lambda: later.append(torch.get_num_threads()))).start()
    thread.join()
    assert later == [torch.get_num_threads()] == [3]


class Homemade(torch.nn.Identity):
    pass


def test_a_few_frames_slow_ones_and_unknown_code_stay_on_the_calling_thread(monkeypatch):
    def stays(monitor, count=20):
        return {place[1:] for place in in_lanes(monitor, whereabouts, range(count), 4)} == {(threading.get_ident(), 3)}

    stock, homemade, hooked, patched, locked = (watching(own_unet()) for _ in range(5))
    locked.model.lock = threading.Lock()
    homemade.model.extra = Homemade()
    hooked.model.head.register_forward_hook(lambda *_: None)
    patched.model.forward = patched.model.forward
    assert not stays(stock) and stays(stock, 6) and all(map(stays, (homemade, hooked, patched, locked)))
    monkeypatch.setattr(lanes, "_SLOW_SECONDS", 0)
    assert stays(stock)


@pytest.mark.parametrize(
    "make", [segmenter, classifier, faster_rcnn, segformer, lambda: lively(lraspp(weights_backbone=None))]
)
def test_twins_of_library_models_answer_alike_at_the_same_time(make):
    monitor = oddlens.Monitor(make(), "energy").fit(frames(range(2)))
    assert monitor.for_lane(1) is not None
    pictures = [frame(number, (64, 64)) for number in range(10)]
    for picture, result in zip(pictures, in_lanes(monitor, lambda twin, each: twin(each), pictures, 4), strict=True):
        torch.testing.assert_close(result.score, monitor(picture).score, atol=1e-3, rtol=1e-3)


def test_an_error_in_a_lane_comes_after_the_results_before_it():
    seen = []
    with pytest.raises(ZeroDivisionError):
        seen.extend(in_lanes(watching(own_unet()), lambda _, item: item + 0 // (item - 9), range(1000), 4))
    assert seen == list(range(9)) and torch.get_num_threads() == 3


@pytest.mark.parametrize("exported", [False, True])
def test_a_scan_in_lanes_equals_one_on_a_single_thread(tmp_path, exported):
    monitor = watching(own_unet(), "hybrid")
    if exported:
        monitor.export(tmp_path / "site.onnx")
        monitor = oddlens.load(tmp_path / "site.onnx")
    monitor.watch_region(np.tri(8))
    assert monitor.for_lane(1).region is monitor.region
    folder = write_frames(tmp_path / "in", [frame(n, (48, 64 + 8 * (n % 2)), (4, 26, 20, 42)) for n in range(12)])
    (folder / "5b.png").write_text("broken")
    write_clip(folder / "clip.mp4", frames(range(40)))
    assert oddlens.scan(monitor, folder, tmp_path / "lanes", maps=True).errors == 1
    torch.set_num_threads(1)
    oddlens.scan(monitor, folder, tmp_path / "single", maps=True)
    for ours, single in zip(findings(tmp_path / "lanes"), findings(tmp_path / "single"), strict=True):
        assert all(ours.get(key) == single.get(key) for key in ("source", "frame", "alarm", "map"))
        if "map" in ours:
            maps = [np.load(tmp_path / name / ours["map"]) for name in ("lanes", "single")]
            np.testing.assert_allclose(*maps, atol=1e-4)
