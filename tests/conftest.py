import os
from pathlib import Path

import pytest
import torch

from oddlens.errors import ModelError
from oddlens.models import Backbone

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets: ODDLENS_DATA, else shared/data beside the checkout."""
    folder = Path(os.environ.get("ODDLENS_DATA", ROOT.parent / "shared" / "data"))
    if not (folder / "camvid").is_dir():
        pytest.skip("the real data sets are not here")
    return folder


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def backbone_weights():
    """For tests of the built-in monitors, whose backbone is downloaded on first use."""
    try:
        Backbone()
    except ModelError as error:
        pytest.skip(str(error))
