import pytest

from helpers import EVENTFUL, TINY, draw_set, train
from listings import ROWS, touch


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # this process has read the variable already
        patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path_factory.mktemp("hub")))
        yield


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """45 training and 15 validation images in three colours. Tests that change it take a copy."""
    root = tmp_path_factory.mktemp("colours")
    draw_set(root / "train", 15)
    draw_set(root / "val", 5, seed=1)
    return root


@pytest.fixture(scope="session")
def trained(data, tmp_path_factory):
    """A finished run that has learnt the colours."""
    return train(data, tmp_path_factory.mktemp("trained"), f"{TINY} --epochs 4 --checkpoint-freq 2")


@pytest.fixture(scope="session")
def plain(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="session")
def unbroken(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("unbroken"), f"{EVENTFUL} --workers 0")


@pytest.fixture
def in_folder_with_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    touch(*(f"images/{i}.jpg" for i, _ in ROWS))
