"""For any history and profile, building a request is deterministic and respects every limit."""

import functools
import io

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from PIL import Image as Pillow
from pypdf import PdfReader

from foveate import (
    Agent,
    DropPolicy,
    File,
    FoveateError,
    Image,
    MediaLimitError,
    MediaPolicy,
    MockLLM,
    look,
    tool,
)
from foveate.llm import Sizing
from foveate.request.eviction import EvictionCandidate, RequestSize, plan_evictions, sum_sizes
from tests.support.fixtures import get_media, get_text, make_call, make_image, make_png

request_sizes = st.builds(RequestSize, *[st.integers(0, 6)] * 7)
drop_policies = st.none() | st.builds(
    DropPolicy, st.integers(0, 3), st.integers(1, 4), st.sampled_from(["tool_results", "all"])
)


@st.composite
def draw_history(draw):
    shapes = draw(
        st.lists(st.tuples(st.booleans(), request_sizes, *[st.booleans()] * 3), max_size=30)
    )
    items, turn = [], 0
    for index, (new_turn, load, is_image, from_tool, oversize) in enumerate(shapes):
        turn += new_turn
        oversize &= load.request_count > 0
        items.append(
            EvictionCandidate(str(index), turn, load, is_image, from_tool, False, oversize)
        )
    items = [
        item._replace(is_required=item.turn_index == turn and not item.is_from_tool)
        for item in items
    ]
    return items, turn


@settings(max_examples=150)
@given(
    draw_history(),
    st.builds(RequestSize, *[st.integers(1, 40)] * 7),
    st.integers(1, 9),
    drop_policies,
    st.booleans(),
)
def test_eviction_meets_every_limit_unless_required_attachments_exceed_it(
    history, limits, many_images, drop, minimal
):
    items, turn = history
    options = {
        "current_turn_index": turn,
        "many_images": many_images,
        "drop": drop,
        "minimal": minimal,
    }

    def is_within_limits(retained):
        has_too_many_large_images = (
            any(item.is_oversize for item in retained)
            and sum_sizes(retained).request_count > many_images
        )
        pairs = zip(sum_sizes(retained), limits, strict=True)
        return not has_too_many_large_images and all(actual <= limit for actual, limit in pairs)

    try:
        evicted = plan_evictions(items, limits, **options)
    except MediaLimitError:
        assert not is_within_limits([item for item in items if item.is_required])
        return
    retained = [item for item in items if item.occurrence_id not in evicted]
    assert is_within_limits(retained)
    assert all(item in retained for item in items if item.is_required)
    assert plan_evictions(items, limits, **options) == evicted
    assert plan_evictions(retained, limits, **options) == []
    assert drop or not evicted or not is_within_limits(items)


# The size in pixels and the number of incompressible bytes of each kind of image.
IMAGE_SHAPES = {"small": ((64, 48), 0), "heavy": ((300, 300), 60_000), "tall": ((200, 2500), 0)}


@functools.cache
def make_file(kind, seed):
    if kind == "pdf":
        pages = [Pillow.new("RGB", (90, 120), (seed, n, 9)) for n in range(seed + 1)]
        pages[0].save(buffer := io.BytesIO(), "PDF", save_all=True, append_images=pages[1:])
        return File.from_bytes(buffer.getvalue())
    if kind == "text":
        return File.from_bytes(f"line {seed}\n".encode() * 10**seed, name="notes.txt")
    size, noise = IMAGE_SHAPES[kind]
    return Image.from_bytes(make_png(seed, size, noise))


file_lists = st.lists(
    st.tuples(st.sampled_from(["small", "heavy", "tall", "pdf", "text"]), st.integers(0, 4)),
    max_size=3,
)
profiles = st.fixed_dictionaries(
    {
        "image_support": st.sampled_from(["yes", "yes", "yes", "no"]),
        "pdf": st.booleans(),
        "image_types": st.sampled_from([("image/png", "image/jpeg"), ("image/jpeg",)]),
        "sizing": st.sampled_from([Sizing(600, cell=28), Sizing(1500)]),
        "max_images": st.integers(1, 12),
        "max_pages": st.integers(1, 8),
        "max_part_bytes": st.sampled_from([30_000, 5_000_000]),
        "max_request_bytes": st.sampled_from([150_000, 400_000, 20_000_000]),
        "many_images": st.integers(2, 6),
        "many_image_side": st.just(400),
        "context_window": st.sampled_from([None, 4000, 12_000]),
    }
)


def run_conversation(turns, limits, drop):
    """Run `turns`, which are pairs of user files and tool files, and return the mock model."""

    @tool
    def fetch(turn: int):
        return ["Found.", *(make_file(*file) for file in turns[turn][1])]

    def choose_reply(request):
        is_question = request.tools and request.turns[-1].role == "user"
        is_follow_up = request.turns[-1].text.endswith("Continue.")
        return make_call("fetch", turn=turn) if is_question and not is_follow_up else "ok"

    llm, runs = MockLLM(choose_reply, **limits), []
    agent = Agent(llm, tools=[fetch, look], media=MediaPolicy(drop=drop))
    for turn, (user_files, _) in enumerate(turns):
        message = [f"Turn {turn}.", *(make_file(*file) for file in user_files)]
        try:
            result = agent.run_sync(message, runs=runs)
        except FoveateError as error:
            assert user_files and isinstance(error, ValueError)
            if error.run_id is None:
                continue
            # New attachments that fit alone can exceed these two limits together with the
            # prompt text, which is measured only after the run has started.
            assert isinstance(error, MediaLimitError)
            assert error.scope in ("context_window", "request_bytes")
            runs.append(error.run_id)
            result = agent.run_sync("Continue.", runs=runs)
        assert result.status == "success"
        runs.append(result.run_id)
        for ref in (ref for message in result.messages[1:] for ref in message.media):
            assert ref.id in get_text(llm.requests[-1])
    return llm


@pytest.mark.parametrize("example_count", [12, pytest.param(100, marks=pytest.mark.slow)])
def test_any_conversation_produces_valid_and_repeatable_requests(example_count):
    # The shrink phase is disabled because it would take many minutes.
    @settings(max_examples=example_count, phases=[Phase.generate])
    @given(
        st.lists(st.tuples(file_lists, file_lists), min_size=1, max_size=5), profiles, drop_policies
    )
    def check_conversation(turns, limits, drop):
        first, second = (run_conversation(turns, limits, drop) for _ in range(2))
        for request in first.requests:
            assert_within_profile(request, first.known_profile)
        assert list(map(get_request_content, first.requests)) == list(
            map(get_request_content, second.requests)
        )

    check_conversation()


async def test_next_turn_works_after_text_and_new_images_exceed_the_context_window():
    # The images count 9 * 441 = 3,969 tokens, so they fit only without the text.
    images = [make_image(seed, size=(588, 588)) for seed in range(9)]
    agent = Agent(MockLLM(lambda request: "ok", context_window=4000))
    with pytest.raises(MediaLimitError) as raised:
        await agent.run(["Compare these images. " * 40, *images])
    assert raised.value.scope == "context_window"
    assert raised.value.run_id is not None
    assert (await agent.run("Continue.", runs=[raised.value.run_id])).answer == "ok"


def get_request_content(request):
    return get_text(request), [part.sha256 for part in get_media(request)]


def assert_within_profile(request, profile):
    images = [part for part in get_media(request) if part.kind == "image"]
    sides = [max(Pillow.open(io.BytesIO(image.data)).size) for image in images]
    pages = sum(
        len(PdfReader(io.BytesIO(part.data)).pages)
        for part in get_media(request)
        if part.kind == "pdf"
    )
    assert len(images) <= (profile.max_images if profile.vision == "yes" else 0)
    assert len(images) <= profile.many_images or max(sides) <= profile.many_image_side
    assert all(image.media_type in profile.image_types for image in images)
    assert all(len(image.base64) <= profile.max_part_bytes for image in images)
    assert pages <= (profile.max_pages if profile.pdf else 0)
    assert (
        sum(len(part.base64) for part in get_media(request)) + len(get_text(request))
        <= profile.max_request_bytes
    )
    tokens = sum(profile.sizing.count_tokens(image.width, image.height) or 85 for image in images)
    tokens += pages * profile.page_tokens + len(get_text(request)) // 4
    assert tokens <= (profile.context_window or tokens)
