"""Building models, and fetching their weights."""

import io
import socket
import socketserver
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import constants
from PIL import Image

from helpers import (
    load,
    predict,
    raising,
    train,
)
from plainfit.errors import UnreadableImage, UserError
from plainfit.models import checkpoint, dinov2, hub, models


def test_a_hub_that_never_answers_is_given_up_once(monkeypatch, capsys, request):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub, "HUB_SECONDS", 0.2)
        monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("the client is retrying"))
        hub.hub_answers.cache_clear()
        request.addfinalizer(hub.hub_answers.cache_clear)
        for name in ("test_resnet", "test_vit"):
            with pytest.raises(UserError, match="cannot fetch pretrained weights"):
                models.build(name, {}, 3, pretrained=True)
    assert capsys.readouterr().err.count("does not answer") == 1 and not constants.HF_HUB_OFFLINE


def test_a_dropped_connection_is_retried_and_its_cause_shown(monkeypatch, capsys, request):
    connections = []

    class Dropping(socketserver.BaseRequestHandler):
        def handle(self):
            connections.append(self.request.recv(4096))

    with socketserver.TCPServer(("127.0.0.1", 0), Dropping) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        request.addfinalizer(hub.hub_answers.cache_clear)
        address = f"http://127.0.0.1:{server.server_address[1]}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(time, "sleep", lambda _: None)
        hub.hub_answers.cache_clear()
        with pytest.raises(UserError, match="disconnected"):
            models.build("test_resnet", {}, 3, pretrained=True)
        server.shutdown()
    assert len(connections) > 3 and "does not answer" not in capsys.readouterr().err


def test_a_model_that_goes_on_after_its_head_has_no_features(trained):
    classifier = checkpoint.load(trained)
    assert models.backbone_of(classifier) is not None
    classifier.model.register_forward_hook(lambda _model, _inputs, logits: logits.tanh())
    assert models.backbone_of(classifier) is None


@pytest.mark.parametrize("one", [np.zeros((40, 48, 3), np.uint8), np.zeros((40, 48), np.uint8), io.BytesIO(b"a\nb")])
def test_one_image_is_no_list(trained, one):
    with pytest.raises(TypeError, match="expected a list"):
        checkpoint.load(trained).probabilities(one)
    assert checkpoint.load(trained).probabilities(np.zeros((5, 40, 48, 3), np.uint8)).shape == (5, 3)


def test_every_form_of_an_image_gets_predicts_answer(trained, tmp_path, capsys):
    path = tmp_path / "large.jpg"  # large enough to be decoded at a reduced size
    Image.fromarray(np.random.default_rng(0).integers(256, size=(300, 400, 3), dtype=np.uint8)).save(path)
    row, model = predict(capsys, trained, path)[1][0], load(trained, "cpu")
    forms = [path, str(path), path.read_bytes(), Image.open(path), io.BytesIO(path.read_bytes())]
    for answer in [*model.predict(forms), *map(model.predict, forms)]:
        assert answer == (row["label"], pytest.approx(row["probability"], abs=2e-6))
    assert model.predict(np.asarray(Image.open(path)))[1] == pytest.approx(row["probability"], abs=0.02)
    assert model.probabilities(forms).shape == (5, 3) and model.predict([]) == []
    with pytest.raises(UnreadableImage, match=r"item 1 of the list \(gone.png\)"):
        model.predict([path, "gone.png"])


def test_a_proxy_that_refuses_counts_as_no_hub(monkeypatch, request):
    session = SimpleNamespace(head=lambda *_, **__: raising(type("ProxyError", (Exception,), {})())())
    monkeypatch.setattr(hub, "get_session", lambda: session)
    hub.hub_answers.cache_clear(), request.addfinalizer(hub.hub_answers.cache_clear)
    assert not hub.hub_answers()


def test_a_full_disk_is_no_missing_model(data, tmp_path, monkeypatch):
    monkeypatch.setattr(dinov2, "hf_hub_download", lambda *_: raising(OSError(28, "No space left on device"))())
    with pytest.raises(OSError, match="is full"):
        train(data, tmp_path, "--model auto")
