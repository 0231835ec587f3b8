"""The real SigLIP, both sides."""

import shutil

import pytest

from helpers import ONLINE, SHARED, finish, predict, start
from listings import write


@pytest.mark.hub
@pytest.mark.skipif(not SHARED.exists(), reason="needs the real photos")
def test_the_real_siglip_knows_ants_from_bees(tmp_path, monkeypatch, capsys):
    """Downloads the model. Wrongly mapped weights or tokens would score about 50%."""
    monkeypatch.chdir(tmp_path)
    for name in ("ants", "bees"):
        (tmp_path / "photos" / f"some {name}").mkdir(parents=True)
        for path in sorted((SHARED / "data/hymenoptera/val" / name).iterdir())[:6]:
            shutil.copy(path, f"photos/some {name}")
    write("classes.txt", "ants", "bees")
    finish(start("train.py", "--data photos --model auto --class-map classes.txt --device cpu", **ONLINE))
    assert sum(f"some {row['label']}" in row["path"] for row in predict(capsys, "runs/photos", "photos")[1]) >= 11
