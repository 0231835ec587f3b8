"""Building models, and fetching their weights."""

import socket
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
