"""Building models, and fetching their weights."""

import socket
import socketserver
import threading
import time

import pytest
from huggingface_hub import constants

import models
from errors import UserError


def test_a_hub_that_never_answers_is_given_up_once(monkeypatch, capsys, request):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(models, "HUB_SECONDS", 0.2)
        monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("the client is retrying"))
        models.hub_answers.cache_clear()
        request.addfinalizer(models.hub_answers.cache_clear)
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
        request.addfinalizer(models.hub_answers.cache_clear)
        address = f"http://127.0.0.1:{server.server_address[1]}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(time, "sleep", lambda _: None)
        models.hub_answers.cache_clear()
        with pytest.raises(UserError, match="disconnected"):
            models.build("test_resnet", {}, 3, pretrained=True)
        server.shutdown()
    assert len(connections) > 3 and "does not answer" not in capsys.readouterr().err
