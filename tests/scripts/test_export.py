import json
import sys

import onnx
import onnxruntime
import pytest
import torch

import export
from helpers import TINY, evaluate, predict, run_export, train
from plainfit.errors import UserError


@pytest.mark.parametrize("model", ["", "--model test_vit --model-kwargs patch_size=8 depth=1"], ids=["conv", "vit"])
def test_an_export_answers_like_its_checkpoint(data, tmp_path, capsys, model):
    out, file = train(data, tmp_path / "run", f"{TINY} {model}"), tmp_path / "model.onnx"
    run_export(out, file)
    graph = onnx.load(file).graph
    assert onnx.load(file).ir_version == 8 and "ONNX Runtime 1.14" in capsys.readouterr().out
    assert [node.op_type for node in graph.node if "pixels" in node.input and node.op_type != "Shape"] == ["Cast"]
    for ours, theirs in zip(predict(capsys, out, data / "val")[1], predict(capsys, file, data / "val")[1], strict=True):
        assert theirs == pytest.approx(ours, abs=1e-4)
    assert evaluate(capsys, file, data)["loss"] == pytest.approx(evaluate(capsys, out, data)["loss"], abs=1e-4)
    session = onnxruntime.InferenceSession(file)
    stored = {
        key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items() if "." not in key
    }
    assert stored["classes"] == ["blue", "green", "red"] and stored["preprocess"]["img_size"] == [16, 16]
    logits, probabilities = map(
        torch.from_numpy, session.run(None, {"pixels": torch.ones(5, 16, 16, 3).byte().numpy()})
    )
    torch.testing.assert_close(probabilities, (logits / stored["temperature"]).softmax(1))


@pytest.mark.parametrize("own_folder", [False, True])
def test_int8(trained, data, tmp_path, capsys, own_folder):
    flags = ["--quantization-path", data / "train"] if own_folder else ["--quantization-split", 0.4]
    run_export(trained, tmp_path / "int8.onnx", "--int8", *flags)
    out, err = capsys.readouterr()
    assert f"Calibrating on {45 if own_folder else 18} images" in err and "On 60 images" in out
    assert b"QuantizeLinear" in (tmp_path / "int8.onnx").read_bytes()
    assert evaluate(capsys, tmp_path / "int8.onnx", data)["top1"] == 100


def test_a_disagreeing_export_is_not_written(trained, tmp_path, monkeypatch):
    forward = export.Deployed.forward
    monkeypatch.setattr(export.Deployed, "forward", lambda self, pixels: forward(self, pixels.flip(3) // 2))
    with pytest.raises(UserError, match="disagree"):
        run_export(trained, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_without_onnx_the_message_says_what_to_install(trained, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UserError, match="pip install onnx onnxruntime onnxscript"):
        run_export(trained, tmp_path / "model.onnx")
