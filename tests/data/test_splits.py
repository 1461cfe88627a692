import json
import os
import pickle
import zipfile

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from oddlens.data.minimuad import download_minimuad
from oddlens.data.splits import open_split
from oddlens.errors import InputError
from oddlens.evidence import UNKNOWN, VOID


def photo(path, width=4):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (width, 1), (9, 99, 199)).save(path)


def pair(root, image, mask, values, dtype=np.uint8):
    photo(root / image, len(values))
    (root / mask).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.array([values], dtype)).save(root / mask)


def first_labels(split):
    return split[0].labels[0].tolist()


CITY = "leftImg8bit/val/bonn/b_1_leftImg8bit.png", "gtFine/val/bonn/b_1_gtFine_labelIds.png"
MUAD = "ood/leftImg8bit/7_leftImg8bit.png", "ood/leftLabel/7_leftLabel.png"
FISHY = "leftImg8bit/test/04_Weg/04_Weg_8_leftImg8bit.png", "fishy/0000_04_Weg_8_labels.png"
LAYOUTS = {
    "camvid": ("images/0001TP_1.png", "labels/0001TP_1.png", ".", [0, 10, 11, 12], [0, 10, VOID, UNKNOWN]),
    "muad": (*MUAD, "ood", [12, 18, 19, 20, 21, 255], [12, 18, UNKNOWN, UNKNOWN, VOID, VOID]),
    "cityscapes": (*CITY, "val", [0, 7, 26, 33], [VOID, 0, 13, 18]),
    "cityscapes by its photos": (*CITY, "leftImg8bit/val", [8], [1]),
    "road anomaly": ("frames/a.b.jpg", "frames/a.b.labels/labels_semantic.png", ".", [0, 2], [0, UNKNOWN]),
    "road anomaly copy": ("images/0.jpg", "labels_masks/0.png", ".", [0, 2], [0, UNKNOWN]),
    "smiyc": ("images/v.webp", "labels_masks/v_labels_semantic.png", ".", [0, 1, 255], [0, UNKNOWN, VOID]),
    "smiyc copy": ("images/0.png", "labels_masks/0.png", ".", [0, 1, 255], [0, UNKNOWN, VOID]),
    "fishyscapes": (*FISHY, ".", [0, 1, 255], [0, UNKNOWN, VOID]),
    "fishyscapes by its masks": (*FISHY, "fishy", [1], [UNKNOWN]),
    "streethazards": ("images/test/t5/1.png", "annotations/test/t5/1.png", "test", [1, 13, 14], [0, 12, UNKNOWN]),
    "streethazards by its root": ("images/test/t5/1.png", "annotations/test/t5/1.png", ".", [14], [UNKNOWN]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_are_recognised(tmp_path, layout):
    image, mask, part, values, expected = LAYOUTS[layout]
    pair(tmp_path, image, mask, values)
    split = open_split(tmp_path / part)
    assert (len(split), split.task, first_labels(split)) == (1, "pixels", expected)


def test_other_renderings_of_a_mask_and_unlabelled_test_frames(tmp_path):
    pair(tmp_path, "images/v.jpg", "labels_masks/v_labels_semantic.png", [0, 1])
    photo(tmp_path / "labels_masks/v_labels_semantic_color.png")
    photo(tmp_path / "images/test.jpg")
    split = open_split(tmp_path)
    assert len(split) == 1
    assert "test.jpg" in split.notes[0]


def test_both_definitions_of_unknown_in_muad(tmp_path):
    pair(tmp_path, *MUAD, [12, 13, 16, 19])
    assert "19 and 20" in open_split(tmp_path / "ood").unknown
    other = open_split(tmp_path / "ood", encoding="muad-torch-uncertainty")
    assert (first_labels(other), len(other.class_names)) == ([UNKNOWN, 12, UNKNOWN, UNKNOWN], 15)
    with pytest.raises(InputError, match="name one"):
        open_split(tmp_path)


def test_held_out_classes_become_unknown_and_the_rest_close_up(tmp_path):
    pair(tmp_path, "images/0001TP_1.png", "labels/0001TP_1.png", [0, 1, 2, 9, 11, 12])
    split = open_split(tmp_path, hold_out=["building", 9])
    assert first_labels(split) == [0, UNKNOWN, 1, UNKNOWN, VOID, UNKNOWN]
    assert split.class_names[:2] == ("sky", "pole")
    assert split.unknown.endswith("held out: building, pedestrian")
    with pytest.raises(InputError, match="did you mean 'pedestrian'"):
        open_split(tmp_path, hold_out=["pedestrain"])


@pytest.mark.parametrize(
    ("folder", "values"), [("masks", [0, 1]), ("labels_masks", [0, 255]), ("labels_masks", [1, 2])]
)
def test_an_ambiguous_encoding_is_asked_for(tmp_path, folder, values):
    pair(tmp_path, "images/a.jpg", f"{folder}/a.png", values)
    with pytest.raises(InputError, match="--encoding"):
        open_split(tmp_path)
    (tmp_path / "encoding.txt").write_bytes(f"\ufeffnormal = {values[0]}\r\n\r\nunknown={values[1]}\r\n".encode())
    assert first_labels(open_split(tmp_path)) == [0, UNKNOWN]


def test_an_unlisted_value_names_itself_and_its_file(tmp_path):
    pair(tmp_path, "images/a.jpg", "labels_masks/a.png", [0, 1, 255, 236])
    with pytest.raises(InputError, match=r"a\.png holds the value 236"):
        open_split(tmp_path)[0]


@pytest.mark.parametrize("kind", ["binary", "one bit", "palette", "16-bit", "rgb", "palette of colours"])
def test_masks_as_people_save_them(tmp_path, kind):
    palette = Image.fromarray(np.array([[0, 1]], np.uint8)).convert("P")
    palette.putpalette([10, 20, 30, 255, 0, 0])
    mask, encoding = {
        "binary": (Image.fromarray(np.array([[0, 255]], np.uint8)), "binary"),
        "one bit": (Image.fromarray(np.array([[False, True]])), "smiyc"),
        "palette": (palette, "smiyc"),
        "16-bit": (Image.fromarray(np.array([[300, 65535]], np.uint16)), "road=300; unknown=65535"),
        "rgb": (palette.convert("RGB"), "normal=#0a141e unknown=#FF0000"),
        "palette of colours": (palette, "unknown=#FF0000 normal=#0a141e"),
    }[kind]
    pair(tmp_path, "images/a.jpg", "masks/a.png", [0, 0])
    mask.save(tmp_path / "masks/a.png")
    assert first_labels(open_split(tmp_path, encoding=encoding)) == [0, UNKNOWN]


@pytest.mark.parametrize("encoding", ["smyic", "normal=0 unknown=0", "unknown=1", "normal=0 car=1", "normal=0-99999"])
def test_a_bad_encoding_is_refused(tmp_path, encoding):
    pair(tmp_path, "images/a.jpg", "masks/a.png", [0])
    with pytest.raises(InputError, match="encoding"):
        open_split(tmp_path, encoding=encoding)


@pytest.mark.parametrize(("extra", "message"), [("images/b.jpg", "has no mask"), ("masks/b.png", "has no photo")])
def test_nothing_is_dropped_silently(tmp_path, extra, message):
    pair(tmp_path, "images/a.jpg", "masks/a.png", [0])
    photo(tmp_path / extra)
    with pytest.raises(InputError, match=message):
        open_split(tmp_path, encoding="binary")


def test_a_plain_folder_has_no_labels_and_holds_no_masks(tmp_path):
    photos = ["day/a.jpg", "day/a.png", "labels/tin.png", "night [2]/夜.JPG", "x/y/photos/c.jpg"]
    for name in [*photos, "day/a_mask.png", "x/y/masks/c.png", "day/.hidden.jpg"]:
        photo(tmp_path / name)
    (tmp_path / "camera.json").write_text("{}")
    split = open_split(tmp_path)
    assert [example.name for example in split] == photos
    assert (split.task, split[0].labels) == (None, None)
    assert split.notes[0].startswith("2 files")


def test_class_folders_only_when_asked(tmp_path):
    for name in ("cat/deep/1.png", "dog/1.png", "emu/1.png"):
        photo(tmp_path / name)
    split = open_split(tmp_path, task="images", hold_out=["dog"])
    assert ([example.labels for example in split], split.class_names) == ([0, UNKNOWN, 1], ("cat", "emu"))
    assert split[1:][0].name == "dog/1.png"


def test_openood_lists_as_windows_saves_them(tmp_path):
    for name in ("lsun/a b.png", "cifar/c.png"):
        photo(tmp_path / "images_classic" / name)
    listing = tmp_path / "benchmark_imglist/cifar10/test.txt"
    listing.parent.mkdir(parents=True)
    listing.write_bytes("\ufefflsun\\a b.png -1\r\n\r\ncifar/c.png\t3 \r\n".encode())
    assert [example.labels for example in open_split(listing)] == [UNKNOWN, 3]
    listing.write_text("cifar/c.png 3\ncifar/d.png\n")
    with pytest.raises(InputError, match="line 2"):
        open_split(listing)


PIXELS = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)
ROWS = PIXELS.transpose(0, 3, 1, 2).reshape(2, -1)


def test_torchvisions_cifar(tmp_path):
    files = {f"ten/data_batch_{n}": {"data": ROWS, "labels": [1, 0]} for n in range(1, 6)}
    files |= {"ten/batches.meta": {"label_names": ["a", "b"]}, "hundred/meta": {"fine_label_names": ["x", "y"]}}
    files |= {"hundred/test": {"data": ROWS, "fine_labels": [0, 1]}}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(pickle.dumps(content, protocol=3))
    ten, hundred = open_split(tmp_path / "ten/train"), open_split(tmp_path / "hundred/test")
    assert (len(ten), ten[0].labels, ten.class_names, hundred.class_names) == (10, 1, ("a", "b"), ("x", "y"))
    assert (hundred[1].image == PIXELS[1]).all()


def test_a_cifar_pickle_runs_nothing(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for name in ("meta", "test"):
        (tmp_path / name).write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(InputError, match="asks to run"):
        open_split(tmp_path / "test")
    assert not (tmp_path / "made").exists()


def test_torchvisions_svhn_dtd_and_places(tmp_path):
    savemat(tmp_path / "test_32x32.mat", {"X": PIXELS.transpose(1, 2, 3, 0), "y": np.array([[10], [3]], np.uint8)})
    svhn = open_split(tmp_path / "test_32x32.mat")
    assert [example.labels for example in svhn] == [0, 3]
    assert (svhn[1].image == PIXELS[1]).all()
    for name in ("dtd/images/banded/1.jpg", "dtd/images/dotted/1.jpg", "dtd/images/dotted/2.jpg", "val_256/p.jpg"):
        photo(tmp_path / name)
    (tmp_path / "dtd/labels").mkdir()
    (tmp_path / "dtd/labels/test1.txt").write_text("banded/1.jpg\ndotted/2.jpg\n")
    assert [example.name for example in open_split(tmp_path / "dtd/test")] == ["banded/1.jpg", "dotted/2.jpg"]
    assert len(open_split(tmp_path / "dtd")) == 3
    (tmp_path / "categories_places365.txt").write_text("/a/airfield 0\n/b/bakery/shop 1\n")
    (tmp_path / "places365_val.txt").write_text("p.jpg 1\n")
    places = open_split(tmp_path / "val")
    assert places.class_names[places[0].labels] == "bakery/shop"


def test_coco_json(tmp_path):
    photo(tmp_path / "val2017/sub/a.jpg")
    photo(tmp_path / "val2017/b.jpg")
    coco = {
        "images": [{"id": 5, "file_name": "sub\\a.jpg"}, {"id": 6, "file_name": "b.jpg"}],
        "annotations": [{"image_id": 5, "category_id": 90, "bbox": [1, 2, 3, 4], "iscrowd": 1}],
        "categories": [{"id": 90, "name": "kite"}, {"id": 1, "name": "person"}],
    }
    file = tmp_path / "annotations/instances_val2017.json"
    file.parent.mkdir()
    file.write_text(json.dumps(coco), encoding="utf-8-sig")
    split = open_split(file)
    assert {key: value.tolist() for key, value in vars(split[0].labels).items()} == {
        "boxes": [[1, 2, 4, 6]],
        "labels": [1],
        "ignored": [True],
    }
    assert split[1].labels.boxes.shape == (0, 4)
    assert split.in_classes(["person"])[0].labels.labels.tolist() == [UNKNOWN]
    file.write_text(json.dumps(coco | {"categories": []}))
    with pytest.raises(InputError, match="Annotation 0"):
        open_split(file)


def test_voc_xml(tmp_path):
    box = "<bndbox><xmin>1</xmin><ymin>2</ymin><xmax>30</xmax><ymax>40.5</ymax></bndbox>"
    xml = f"<annotation><object><name>person</name><part><name>hand</name>{box}</part>{box}</object></annotation>"
    for folder in ("Annotations", "ImageSets/Main"):
        (tmp_path / folder).mkdir(parents=True)
    for stem in ("a", "b"):
        photo(tmp_path / f"JPEGImages/{stem}.jpg")
        (tmp_path / f"Annotations/{stem}.xml").write_text(xml, encoding="utf-8-sig")
    (tmp_path / "ImageSets/Main/test.txt").write_bytes(b"b\r\n\r\n")
    split = open_split(tmp_path / "test")
    assert (len(open_split(tmp_path)), len(split), split[0].name) == (2, 1, "b.jpg")
    assert (split[0].labels.boxes.tolist(), split[0].labels.labels.tolist()) == ([[0, 1, 30, 40.5]], [14])


def test_minimuad_fetches_only_what_is_lacking(tmp_path, monkeypatch):
    pair(tmp_path / "source", *MUAD, [19])
    with zipfile.ZipFile(tmp_path / "ood.zip", "w") as archive:
        for name in MUAD:
            archive.write(tmp_path / "source" / name, name)
    for part in ("train", "val", "test"):
        (tmp_path / "muad" / part).mkdir(parents=True)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repository, name, repo_type: tmp_path / name)
    download_minimuad(tmp_path / "muad")
    assert first_labels(open_split(tmp_path / "muad/ood")) == [UNKNOWN]
    with pytest.raises(InputError, match=r"Cannot fetch train\.zip"):
        download_minimuad(tmp_path / "other")


@pytest.mark.parametrize(
    ("name", "size"), [("camvid/ood", 117), ("road-anomaly", 20), ("smiyc-anomaly", 10), ("smiyc-obstacle", 30)]
)
def test_real_sets_open_by_themselves(real_data, name, size):
    split = open_split(real_data / name)
    assert (split.name, len(split)) == (name, size)
    assert 0 < (split[0].labels == UNKNOWN).mean() < 0.5
