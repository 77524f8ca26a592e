from pathlib import Path

import pytest

from tercet.model.errors import StartupError
from tercet.ops import startup
from tercet.ops.cli import create_cli
from tercet.ops.settings import DEFAULT_MODEL, Settings, load_settings, misspelt_variables

TOML = 'port = 1\nhost = "file"\nkv-memory = "2GiB"\n\n[defaults]\ntemperature = 0.5\n'


@pytest.fixture
def serve(monkeypatch):
    def run(*arguments):
        seen = []
        monkeypatch.setattr(startup, "run_server", seen.append)
        create_cli()(["serve", *arguments], result_action="return_value", exit_on_error=False)
        return seen[0]

    return run


def test_a_flag_beats_a_variable_which_beats_the_file(serve, tmp_path, monkeypatch):
    (tmp_path / "t.toml").write_text(TOML)
    monkeypatch.setenv("TERCET_CONFIG", str(tmp_path / "t.toml"))
    monkeypatch.setenv("TERCET_HOST", "variable")
    monkeypatch.setenv("TERCET_PORT", "2")
    settings = serve("--port", "3")
    assert (settings.port, settings.host, settings.kv_memory) == (3, "variable", 2**31)
    assert (settings.model, settings.defaults.temperature) == (DEFAULT_MODEL, 0.5)


def test_flags_of_each_kind(serve):
    settings = serve("a/b", "--no-tool-aliases", "--quantize=none", "--defaults", '{"top_k": 5}')
    assert (settings.model, settings.tool_aliases, settings.quantize) == ("a/b", False, "none")
    assert settings.defaults.as_sampling().top_k == 5


def test_defaults_as_a_variable(monkeypatch):
    monkeypatch.setenv("TERCET_DEFAULTS", '{"thinking": false}')
    assert load_settings().defaults.as_thinking().enabled is False


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_alike_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "t.toml").write_bytes(TOML.replace("\n", newline).encode(encoding))
    assert load_settings(config=tmp_path / "t.toml").host == "file"


@pytest.mark.parametrize(
    ("flags", "variables", "file", "message"),
    [
        ({"port": "high"}, {}, None, "--port: Input should be a valid integer"),
        ({"kv_memory": "lots"}, {}, None, "--kv-memory: could not parse"),
        ({"defaults": "{"}, {}, None, "--defaults: .*Expecting property name"),
        ({"defaults": '{"temprature": 1}'}, {}, None, "--defaults: temprature: Extra"),
        ({}, {"TERCET_THREADS": "0"}, None, "TERCET_THREADS: Input should be greater than 0"),
        ({}, {}, 'quantize = "int3"', r"quantize in .*t\.toml: Input should be"),
        ({}, {}, "prot = 1", "unknown setting 'prot'; did you mean port"),
        ({}, {}, "port 1", "not valid TOML: .*line 1"),
        ({}, {}, "Port = 1", "unknown setting 'Port'; did you mean port"),
        ({}, {}, "kv-disk = 1\nkv_disk = 2", "sets kv_disk twice"),
        ({}, {}, 'config = "other.toml"', "can't name another"),
        ({"peers": "nowhere"}, {}, None, "^--peers: 'nowhere' is not a replica's URL"),
        ({"config": "absent.toml"}, {}, None, "absent.toml: No such file"),
    ],
)
def test_a_wrong_value_is_named_with_its_origin(
    tmp_path, monkeypatch, flags, variables, file, message
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    if file is not None:
        (tmp_path / "t.toml").write_text(file)
        flags = {"config": tmp_path / "t.toml"}
    with pytest.raises(StartupError, match=message) as failure:
        load_settings(**flags)
    assert "\n" not in str(failure.value)


def test_a_misspelt_variable_is_noticed_and_others_are_not(monkeypatch):
    for name in ("APIKEY", "KV_MEM", "API_KEY", "URL", "SERVICE_HOST", "PORT_8000_TCP"):
        monkeypatch.setenv(f"TERCET_{name}", "1")
    assert dict(misspelt_variables()) == {
        "TERCET_APIKEY": "TERCET_API_KEY",
        "TERCET_KV_MEM": "TERCET_KV_MEMORY",
    }


def test_a_tilde_is_the_home_folder_in_every_path():
    names = ("chat_template", "cache_dir", "data_dir", "console_dir", "console_capture")
    settings = load_settings(**dict.fromkeys(names, "~/x"))
    assert {getattr(settings, name) for name in names} == {Path.home() / "x"}


def test_the_manual_lists_every_setting():
    manual = (Path(__file__).parents[2] / "docs/reference/settings.md").read_text()
    assert [name for name in Settings.model_fields if f"| `{name}` |" not in manual] == []


def test_keys_and_lists_read_as_people_write_them():
    keys = {
        "api_key": "secret\r\n",
        "api_keys": '{"ann": " hers\\n"}',
        "peer_secret": "s" * 16 + "\n",
    }
    lists = {
        "allowed_origins": "http://a.test/, ",
        "image_hosts": "A.test,",
        "peers": "http://a:1,",
    }
    read = load_settings(**keys, **lists)
    assert (read.api_key, read.api_keys, read.peer_secret) == ("secret", {"ann": "hers"}, "s" * 16)
    assert read.allowed_origins + read.image_hosts + read.peers == (
        "http://a.test",
        "a.test",
        "http://a:1",
    )
