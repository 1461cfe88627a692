"""The built wheel works away from the checkout."""

import json
import os
from pathlib import Path

import pytest
from toys import findings, python, write_frames

from oddlens.data.synthetic import street_scene
from oddlens.errors import OddlensError, import_extra


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Runs the wheel's own `oddlens` script in a given folder."""
    site = tmp_path_factory.mktemp("site")
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", site, Path(__file__).parent.parent)
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, *site.glob("*.whl"))
    environment = os.environ | {"PYTHONPATH": str(site)}
    assert str(site) in python("-c", "import oddlens; print(oddlens.__file__)", env=environment, cwd=site.parent)
    assert (site / "oddlens/py.typed").exists()
    assert sum(file.stat().st_size for file in (site / "oddlens/weights").iterdir()) < 5e6
    return lambda folder, *words: python(site / "bin/oddlens", *words, env=environment, cwd=folder)


def test_the_demo_finds_its_unknowns(installed, tmp_path):
    report = installed(tmp_path, "demo").splitlines()[-1].removeprefix("Report: ")
    results = json.loads((tmp_path / report).with_name("results.json").read_text())
    assert (tmp_path / report).exists() and results["scores"]["default"]["auroc"] > 0.95
    alarms = [row["alarm"] for row in findings(tmp_path / "runs/demo/scan")]
    assert sum(alarms[:12]) >= 7 and sum(alarms[12:]) <= 2


def test_a_photo_is_scanned_straight_after_install(installed, tmp_path, backbone_weights):
    write_frames(tmp_path, {"photo.jpg": street_scene(1, unknown=True)[0]})
    installed(tmp_path, "scan", "photo.jpg")
    [row] = findings(tmp_path / "runs/scan-photo")
    assert row["alarm"] is True and (tmp_path / "runs/scan-photo/overlays/photo.jpg").exists()


def test_a_missing_extra_says_how_to_install_it():
    with pytest.raises(OddlensError, match=r"pip install .*\[hf\]"):
        import_extra("not_installed", "hf")
