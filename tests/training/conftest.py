import pytest
from training_toys import write_toys


@pytest.fixture(scope="session")
def toys(tmp_path_factory):
    return write_toys(tmp_path_factory.mktemp("toys"))
