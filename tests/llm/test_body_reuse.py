"""A body that reuses the previous request's fragments equals one that is encoded from nothing."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foveate.core.request import Request, Turn
from foveate.llm import BedrockProvider, resolve_provider

TURNS = st.builds(Turn, st.sampled_from(["user", "assistant"]), st.tuples(st.sampled_from("abc")))
# Each edit replaces a slice of the turns, and sets the system prompt.
EDITS = st.tuples(st.integers(0, 12), st.integers(0, 2), st.lists(TURNS, max_size=3), st.booleans())
CODECS = {
    **{name: resolve_provider(f"{name}:m").codec for name in ("anthropic", "mistral", "gemini")},
    "converse": BedrockProvider("amazon.nova-pro-v1:0", api_key="key", region="us-east-1").codec,
}


@pytest.mark.parametrize("name", CODECS)
@given(edits=st.lists(EDITS, max_size=8))
def test_body_equals_a_new_encoding_after_any_edits(name, edits):
    codec, turns = CODECS[name], []
    for start, length, new_turns, has_prompt in edits:
        turns[start : start + length] = new_turns
        copies = [Turn(turn.role, turn.parts) for turn in turns]
        reused, expected = (
            b"".join(codec.encode(Request(list(items), "Be brief." * has_prompt)))
            for items in (turns, copies)
        )
        assert reused == expected
