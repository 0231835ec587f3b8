"""export.py RUN FOLDER"""

import pytest
import timm
import torch
from PIL import Image

from helpers import predict, run_export, train
from plainfit.errors import UserError


@pytest.mark.parametrize("flags", ["test_resnet --crop-mode center", "test_vit --crop-mode squash --in-chans 1"])
def test_plain_timm_gives_our_answers(data, tmp_path, capsys, flags):
    out = train(data, tmp_path / "run", f"--pretrained false --epochs 2 --amp false --img-size 32 --model {flags}")
    run_export(out, tmp_path / "folder")
    model = timm.create_model(f"local-dir:{tmp_path / 'folder'}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    rows = predict(capsys, out, data / "val")[1]
    for row, again in zip(rows, predict(capsys, tmp_path / "folder", data / "val")[1], strict=True):
        image = Image.open(row["path"]).convert("L" if "chans" in flags else "RGB")
        with torch.no_grad():
            probability, label = model(transform(image)[None]).softmax(1)[0].max(0)
        assert model.pretrained_cfg["label_names"][label] == row["label"] == again["label"]
        assert float(probability) == pytest.approx(row["probability"], abs=5e-3)


def test_what_timm_cannot_answer_is_refused(trained, tmp_path):
    with pytest.raises(UserError, match=r"not one of timm's models.*\.onnx"):
        run_export(trained, tmp_path / "folder")
    with pytest.raises(UserError, match="holds no run"):
        run_export(trained, trained)
    assert not (tmp_path / "folder").exists()
