"""The manual's examples work, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
import typer.main
from toys import cli, write_clip, write_frames

from oddlens.cli import app
from oddlens.data.synthetic import street_scene

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The other pages' commands need data sets or long runs, so they are only parsed.
HOW_TOS = ("scan.md", "own-model.md")
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S)
    return [(language, text) for language, text in found if language in languages]


def commands(text):
    lines = (shlex.split(line, comments=True) for line in text.replace("\\\n", " ").splitlines())
    return [words[1:] for words in lines if words[:1] == ["oddlens"]]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch, request):
    if '"road' in "".join(text for _, text in blocks(page, "python")):
        request.getfixturevalue("backbone_weights")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    streets = [street_scene(seed, (64, 128))[0] for seed in range(23)]
    write_frames(tmp_path / "normal", streets[:4])
    write_frames(tmp_path / "more-normal", streets[4:])
    write_frames(tmp_path, {"photo.jpg": street_scene(99, (96, 160), unknown=True)[0]})
    write_clip(tmp_path / "dashcam.mp4", streets[:3])
    names = {"__name__": "example"}
    for language, text in blocks(page, "python", *["sh"] * (page.name in HOW_TOS)):
        if language == "sh":
            for words in commands(text):
                result = cli(*words)
                assert result.exit_code == 0, result.output
        elif file := re.match(r"# (\w+\.py)\n", text):
            Path(file[1]).write_text(text)
        else:
            exec(compile(text, str(page), "exec"), names)


@every_page
def test_the_commands_parse(page):
    known = typer.main.get_command(app).commands
    for _, text in blocks(page, "sh", "console"):
        for name, *words in commands(text):
            assert known[name].make_context(name, words).params


@every_page
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
