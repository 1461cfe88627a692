import threading
import time

import numpy as np
import pytest
import torch
from toys import findings, frame, frames, own_unet, watching, write_clip, write_frames

import oddlens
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
    assert items == tuple(range(20)) and len(set(workers)) > 1 and set(threads) == {1}
    later = []
    (thread := threading.Thread(target=lambda: later.append(torch.get_num_threads()))).start()
    thread.join()
    assert later == [torch.get_num_threads()] == [3]


def test_a_few_frames_and_other_peoples_models_stay_on_the_calling_thread():
    for monitor, count in [(watching(own_unet()), 5), (watching(), 20), (watching(own_unet().train()), 20)]:
        assert [*in_lanes(monitor, whereabouts, range(count), 4)] == [
            (n, threading.get_ident(), 3) for n in range(count)
        ]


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
    assert monitor.for_lanes(1).region is monitor.region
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
