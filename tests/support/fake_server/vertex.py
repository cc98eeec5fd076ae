"""Google Vertex AI's variants of the Gemini and Messages APIs."""

from tests.support.fake_server.anthropic import Anthropic
from tests.support.fake_server.api_format import RequestRejected, require_valid
from tests.support.fake_server.gemini import Gemini


class VertexGemini(Gemini):
    key_headers = ("authorization", "x-goog-api-key")


class VertexAnthropic(Anthropic):
    key_headers = ("authorization",)

    def get_default_limits(self):
        limits = {"max_body_bytes": 30_000_000, "max_image_bytes": 5 * 2**20}
        return super().get_default_limits() | limits

    def read_version(self, body):
        for name in body.keys() & {"model", "cache_control"}:
            raise RequestRejected(f"{name}: Extra inputs are not permitted")
        versions = "vertex-2023-10-16", "2026-10-21"
        require_valid(body.get("anthropic_version") in versions, "anthropic_version: Invalid")
        return body["anthropic_version"]
