import json

import pytest
from huggingface_hub import constants

from tercet.model import preflight
from tercet.model.errors import StartupError
from tercet.model.specs.memory import Hardware
from tercet.ops.default_model import PREVIOUS_DEFAULT_MODEL, model_to_serve
from tercet.ops.service import load_engine_config
from tercet.ops.settings import DEFAULT_MODEL, load_settings
from tests.support.mock_hub import COMMIT, MockHub
from tests.support.tiny_models import write_tiny_model
from tests.support.tiny_text import write_text_side

NEW, OLD = DEFAULT_MODEL, PREVIOUS_DEFAULT_MODEL


@pytest.fixture
def download(tmp_path, monkeypatch):
    """Puts a tiny model in an empty hub cache, under any name."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))

    def download(name):
        storage = tmp_path / f"models--{name.replace('/', '--')}"
        (folder := storage / "snapshots" / COMMIT).mkdir(parents=True)
        write_text_side(folder)
        write_tiny_model(folder, "llama")
        (storage / "refs").mkdir()
        (storage / "refs" / "main").write_text(COMMIT)
        return folder

    return download


@pytest.mark.parametrize(
    ("downloaded", "named", "served"),
    [
        ([], None, NEW),
        ([OLD], None, OLD),
        ([OLD, NEW], None, NEW),
        ([OLD], NEW, NEW),
        ([OLD], "acme/other", "acme/other"),
    ],
)
def test_an_upgrade_keeps_the_model_that_is_downloaded(download, caplog, downloaded, named, served):
    for name in downloaded:
        download(name)
    assert model_to_serve(load_settings(**{"model": named} if named else {})) == served
    assert (f"tercet serve {NEW}" in caplog.text) == (served == OLD)


def test_the_engine_is_given_the_model_that_was_kept(download):
    download(OLD)
    assert load_engine_config(load_settings()).name == OLD


def test_half_a_download_of_the_new_default_does_not_count(download):
    download(OLD)
    (download(NEW) / "model.safetensors").unlink()
    assert model_to_serve(load_settings()) == OLD


@pytest.mark.parametrize(("name", "temperature"), [(OLD, 0.2), (NEW, 0.2), ("acme/other", None)])
def test_only_the_default_models_get_our_sampling(download, name, temperature):
    download(name)
    layers = load_engine_config(load_settings(model=name)).defaults.sampling
    assert layers[-1].temperature == temperature


@pytest.fixture
def hub(monkeypatch):
    with MockHub() as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield hub


def test_a_bad_template_is_refused_before_the_weights_download(download, hub):
    files = {path.name: path.read_bytes() for path in download("acme/source").iterdir()}
    hub.repositories["acme/tiny"] = files | {"chat_template.jinja": b"{% if %}"}
    with pytest.raises(StartupError, match="template"):
        load_engine_config(load_settings(model="acme/tiny"))
    assert "model.safetensors" not in hub.downloaded()


def test_a_draft_model_is_not_held_to_the_models_context(download, hub, monkeypatch):
    monkeypatch.setattr(preflight, "_detect_hardware", lambda _: Hardware(2**33, True))
    files = {path.name: path.read_bytes() for path in download("acme/large").iterdir()}
    config = json.loads(files["config.json"]) | {"max_position_embeddings": 64}
    hub.repositories["acme/small"] = files | {"config.json": json.dumps(config).encode()}
    settings = load_settings(model="acme/large", draft_model="acme/small", context_length=128)
    assert "acme--small" in load_engine_config(settings).worker_config.draft_model
