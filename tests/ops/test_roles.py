"""The settings of a prefill or a decode replica."""

import pytest

from model.errors import StartupError
from ops.service import Service
from ops.settings import load_settings

SECRET = "sixteen letters or more"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"role": "prefill"}, "needs the fleet's --peer-secret"),
        ({"role": "prefill", "peer_secret": "short"}, "--peer-secret: .* at least 16"),
        ({"role": "decode", "peer_secret": SECRET}, "needs --peers"),
        ({"role": "decode", "peers": "prefill.test:8000"}, "--peers: .* not a replica's URL"),
        ({"role": "decode", "peers": "http://prefill.test/v1"}, "--peers: .* not a replica's URL"),
        ({"role": "decode", "peers": "http://prefill.test:80000"}, "--peers: .* not a replica's"),
        ({"role": "decode", "peers": "http://10.0.0.300"}, "--peers: .* not a replica's URL"),
        ({"role": "prefill", "upstream": "http://engine.test/v1"}, "not an --upstream"),
    ],
)
def test_a_role_that_cannot_work_is_refused_by_name(flags, cause):
    with pytest.raises(StartupError, match=cause):
        Service(load_settings(**flags))


def test_peers_may_be_written_loosely_and_the_secret_is_never_shown():
    settings = load_settings(peers="http://a.test:1/, https://[::1]:2,", peer_secret=SECRET)
    assert settings.peers == ("http://a.test:1", "https://[::1]:2")
    assert SECRET not in repr(settings)
