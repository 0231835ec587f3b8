import pytest

from helpers import TINY, draw_set, train


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HF_HUB_OFFLINE", "1")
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
