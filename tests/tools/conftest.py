import pytest

from tests.tools.helpers import run_http_server


@pytest.fixture(scope="module", params=["stateless", "handshake"])
def http_server(request):
    with run_http_server(request.param) as server:
        yield server
