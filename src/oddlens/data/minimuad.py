"""Fetches miniMUAD, the small version of MUAD (Franchi et al.), from its makers' Hugging Face data set."""

import zipfile
from pathlib import Path

from oddlens.errors import InputError, first_line
from oddlens.files import atomic_folder
from oddlens.progress import say

REPOSITORY = "ENSTA-U2IS/miniMUAD"
PARTS = ("train", "val", "test", "ood")


def download_minimuad(folder: Path) -> None:
    """Fills `folder` with whichever of the four parts it lacks."""
    from huggingface_hub import hf_hub_download

    for part in (part for part in PARTS if not (folder / part).is_dir()):
        say(f"Downloading {part}.zip from {REPOSITORY}")
        try:
            with zipfile.ZipFile(hf_hub_download(REPOSITORY, f"{part}.zip", repo_type="dataset")) as archive:
                members = [name for name in archive.namelist() if name.startswith(f"{part}/")]
                if not members:
                    raise zipfile.BadZipFile(f"it holds no {part}/ folder")
                with atomic_folder(folder) as scratch:
                    archive.extractall(scratch, members)
        except (OSError, zipfile.BadZipFile) as error:
            raise InputError(
                f"Cannot fetch {part}.zip from the Hugging Face data set {REPOSITORY} ({first_line(error)}): "
                f"check the connection, or unpack it into {folder} yourself."
            ) from error
