import numpy as np
import pytest
from toys import frame, frames, write_clip

from oddlens.data.video import read_video
from oddlens.errors import InputError


@pytest.mark.parametrize("turns", [1, 2, -1])
def test_rotation_metadata_is_applied(tmp_path, turns):
    upright = frame(square=(0, 0, 20, 10))
    path = write_clip(tmp_path / "a.mp4", [np.rot90(upright, -turns)] * 2, rotation=90 * turns)
    np.testing.assert_allclose(next(read_video(path)).pixels(), upright, atol=6)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.MOV"])
def test_a_variable_frame_rate_keeps_its_times(tmp_path, name):
    times = [0, 40, 500, 520, 2000]
    path = write_clip(tmp_path / name, frames(range(5)), times)
    assert [round(1000 * each.seconds) for each in read_video(path)] == times


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {})])
def test_a_cut_off_video_gives_its_frames_and_then_an_error(tmp_path, name, options):
    path, seen = write_clip(tmp_path / name, frames(range(40)), **options), []
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match=r"after \d+ frames"):
        for each in read_video(path):
            seen.append(each.number)
    assert 15 < len(seen) < 30


def test_a_playlist_is_not_followed(tmp_path):
    write_clip(tmp_path / "other.mp4", frames(range(2)))
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(InputError, match="no video"):
        list(read_video(tmp_path / "a.mp4"))
