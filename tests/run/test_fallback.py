import pytest

from foveate import (
    Agent,
    Compaction,
    MockLLM,
    ModelPricing,
    PriceTable,
    ProviderDescriber,
    ProviderError,
    ToolCall,
    Usage,
)
from foveate.llm import FallbackProvider, Reply, resolve_provider
from tests.run.test_incomplete_answers import make_long_history
from tests.support.fake_server import ErrorReply, ScriptedReply
from tests.support.fixtures import get_media, get_text, make_image, make_screenshot_tool

PRIMARY_MODEL, BACKUP_MODEL = "anthropic:claude-sonnet-4-6", "gemini:gemini-3.5-flash"


def make_outage(status_code=503, **fields):
    return ProviderError("Unavailable.", status_code=status_code, **fields)


@pytest.mark.parametrize(
    "error", [make_outage(), make_outage(429), make_outage(429, category="quota")]
)
async def test_run_moves_to_the_next_model_and_is_rebuilt_and_priced_for_it(error):
    first_reply = Reply((ToolCall("shoot", {"n": 1}),), "tool_use", Usage(1000))
    primary = MockLLM([first_reply, error], model="primary")
    backup = MockLLM(
        lambda r: Reply(("Done.",), usage=Usage(1000)), model="backup", image_support="no"
    )
    prices = PriceTable({"primary": ModelPricing(1000, 0), "backup": ModelPricing(10, 0)})
    agent = Agent(
        FallbackProvider([primary, backup]), tools=[make_screenshot_tool()], prices=prices
    )
    result = await agent.run("Go.")
    assert (result.answer, result.cost_usd) == ("Done.", pytest.approx(1.01))
    assert get_media(primary.requests[1]) and not get_media(backup.requests[0])
    assert "mock:backup" in next(n.message for n in result.notices if n.code == "fallback")
    # The failure is remembered, so the next run does not wait for the primary model.
    assert "fallback" in [notice.code for notice in (await agent.run("Again.")).notices]
    assert primary.calls_made == 2


async def test_preferred_model_is_used_again_after_the_cooldown():
    primary = MockLLM([make_outage(), "Primary."], model="primary")
    agent = Agent(FallbackProvider([primary, MockLLM(["Backup."])], cooldown_seconds=0))
    first = await agent.run("Go.")
    second = await agent.run("Again.", runs=first.runs)
    assert (first.answer, second.answer, second.notices) == ("Backup.", "Primary.", [])


async def test_permanent_error_does_not_fall_back():
    backup = MockLLM([])
    with pytest.raises(ProviderError):
        await Agent(FallbackProvider([MockLLM([make_outage(401)]), backup])).run("Go.")
    assert backup.calls_made == 0


@pytest.mark.parametrize("image_support", ["yes", "no"])
async def test_run_is_resumable_when_no_model_can_take_the_request(image_support):
    primary = MockLLM([make_outage(), "Done."], model="primary")
    backup = MockLLM(lambda request: make_outage(), image_support=image_support)
    agent = Agent(FallbackProvider([primary, backup], cooldown_seconds=0))
    with pytest.raises(ProviderError) as caught:
        await agent.run(make_image())
    assert (await agent.resume(caught.value.run_id)).answer == "Done."


async def test_new_image_uses_a_cooling_model_if_the_available_one_cannot_accept_it():
    primary = MockLLM([make_outage(), "Primary."], model="primary")
    agent = Agent(FallbackProvider([primary, MockLLM(["Backup."], image_support="no")]))
    assert (await agent.run("Go.")).answer == "Backup."
    assert (await agent.run(make_image())).answer == "Primary."


async def test_summary_falls_back_too():
    backup = MockLLM(lambda request: "Ten days.")
    chain = FallbackProvider([MockLLM([make_outage()], model="primary"), backup])
    await Agent(chain, compaction=Compaction(1500)).run("Go.", history=make_long_history())
    assert "<summary>\nThe earlier turns" in get_text(backup.requests[-1])


async def test_named_models_of_different_vendors_share_one_run(vendor):
    call = ScriptedReply(calls=[("shoot", {"n": 1})], reasoning="Hm.")

    def answer(request):
        if "claude" not in request.model:
            return "Done."
        return ErrorReply(529) if request.step else call

    server = vendor(answer)
    chain = FallbackProvider([PRIMARY_MODEL, BACKUP_MODEL])
    async with Agent(chain, tools=[make_screenshot_tool()]) as agent:
        result = await agent.run("Go.")
    assert [record.vendor for record in result.usage_records] == ["anthropic", "google"]
    assert [request.status for request in server.requests] == [200, 529, 529, 200]
    assert len(server.requests[-1].images) == 1


@pytest.mark.parametrize("make_primary", [str, resolve_provider])
@pytest.mark.parametrize(("retry_after", "expected_attempts"), [("0", 2), ("60", 1)])
async def test_only_the_last_model_waits_for_a_long_retry_after(
    vendor, monkeypatch, make_primary, retry_after, expected_attempts
):
    async def skip_delay(seconds):
        pass

    monkeypatch.setattr("foveate.llm.http_provider.sleep", skip_delay)
    server = vendor(lambda request: ErrorReply(429, headers={"retry-after": retry_after}))
    chain = FallbackProvider([make_primary(PRIMARY_MODEL), BACKUP_MODEL])
    async with Agent(chain) as agent:
        with pytest.raises(ProviderError):
            await agent.run("Go.")
    is_primary = ["claude" in request.model for request in server.requests]
    assert is_primary == [True] * expected_attempts + [False] * 4


def test_explicit_max_retries_is_retained_and_arguments_are_not_modified():
    default, explicit = (resolve_provider(PRIMARY_MODEL, **s) for s in ({}, {"max_retries": 5}))
    chain = FallbackProvider([FallbackProvider([explicit, default]), BACKUP_MODEL])
    assert [provider.max_retries for provider in chain.providers] == [5, 1, 3]
    assert default.max_retries == 3


def test_describers_with_different_chains_do_not_share_descriptions():
    chains = [PRIMARY_MODEL, BACKUP_MODEL], [BACKUP_MODEL, PRIMARY_MODEL]
    first, second = (ProviderDescriber(FallbackProvider(chain)) for chain in chains)
    assert first.describer_id != second.describer_id


def test_negative_cooldown_is_rejected():
    with pytest.raises(ValueError, match="cooldown_seconds must be at least 0, got -1"):
        FallbackProvider([MockLLM([])], cooldown_seconds=-1)


@pytest.mark.parametrize("providers", [[], "openai:gpt-4.1", [42]])
def test_invalid_list_is_rejected(providers):
    with pytest.raises((TypeError, ValueError), match="providers"):
        FallbackProvider(providers)


async def test_notice_names_only_the_model_that_answered():
    failing = [MockLLM([make_outage()], model=name) for name in ("first", "second")]
    agent = Agent(FallbackProvider([*failing, MockLLM(["Done."], model="third")]))
    [notice] = (await agent.run("Go.")).notices
    assert "mock:third was used" in notice.message
