import io
import subprocess
import wave

import pytest

from foveate import Agent, MediaPolicy, MockLLM, ProviderError, UnsupportedModalityError, attach
from foveate.describers import ProviderDescriber, SpeechToText
from foveate.llm import AnthropicProvider, GeminiProvider
from tests.media.samples import (
    SECRET,
    encode_image,
    make_audio_video,
    make_quadrants,
    make_tagged_photo,
)
from tests.support import find_program
from tests.support.fake_server import FakeServer, ScriptedReply

PNG = encode_image(make_quadrants())


def make_claude_describer(server, **options):
    provider = AnthropicProvider("claude-sonnet-4-6", base_url=server.url, api_key="test")
    return ProviderDescriber(provider, **options)


async def get_described_turn(describer, data, image_support="no", **settings):
    """Return the turn that a model receives when it does not support the attachment `data`."""
    model = MockLLM(["ok"], image_support=image_support)
    async with Agent(model, media=MediaPolicy(on_unsupported=describer), **settings) as agent:
        await agent.run([attach(data), "What is this?"])
    return model.requests[0].turns[0]


async def test_image_description_is_cached_across_agents(tmp_path):
    database_url = f"sqlite:///{tmp_path}/runs.db"
    with FakeServer(replies=["Four coloured quarters.", "Rouge, vert."]) as server:
        for _ in range(2):
            turn = await get_described_turn(
                make_claude_describer(server), PNG, database_url=database_url
            )
            assert "Four coloured quarters." in turn.text and not turn.media
        assert [len(request.images) for request in server.requests] == [1]
        other = await get_described_turn(
            make_claude_describer(server, prompt="In French."), PNG, database_url=database_url
        )
    assert "Rouge, vert." in other.text and "In French." in server.requests[1].text


async def test_duplicate_image_in_a_message_is_described_once():
    with FakeServer() as server:
        policy = MediaPolicy(on_unsupported=make_claude_describer(server))
        async with Agent(MockLLM(["ok"], image_support="no"), media=policy) as agent:
            await agent.run([attach(PNG), attach(PNG)])
    assert len(server.requests) == 1


async def test_audio_is_transcribed_by_a_model_that_supports_audio():
    with FakeServer(replies=["Good morning."]) as server:
        provider = GeminiProvider("gemini-3.5-flash", base_url=server.url, api_key="test")
        turn = await get_described_turn(ProviderDescriber(provider), make_audio_video())
    assert "Good morning." in turn.text
    assert len(server.requests[0].audio) == 1 and "Transcribe" in server.requests[0].text


async def test_video_description_reports_omitted_audio():
    with FakeServer(replies=["Four quarters."]) as server:
        turn = await get_described_turn(make_claude_describer(server), make_video(make_speech(2)))
    assert "Four quarters." in turn.text and "Not described: its audio" in turn.text


async def test_attachment_unsupported_by_the_describer_raises():
    with FakeServer() as server:
        for describer, data in (
            (make_claude_describer(server), make_audio_video()),
            (SpeechToText(), PNG),
        ):
            with pytest.raises(UnsupportedModalityError) as raised:
                await get_described_turn(describer, data)
            assert raised.value.model == "mock"
    assert not server.requests


async def test_declined_description_raises_and_truncated_description_is_labelled(tmp_path):
    database_url = f"sqlite:///{tmp_path}/runs.db"
    replies = [
        ScriptedReply("I would rather not.", stop="refusal"),
        ScriptedReply("Four col", stop="max_tokens"),
    ]
    with FakeServer(replies=replies) as server:
        with pytest.raises(ProviderError, match="refusal"):
            await get_described_turn(make_claude_describer(server), PNG, database_url=database_url)
        assert (
            "cut off"
            in (
                await get_described_turn(
                    make_claude_describer(server), PNG, database_url=database_url
                )
            ).text
        )


@pytest.fixture(scope="module")
def whisper():
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    return SpeechToText("openai/whisper-tiny")


def make_speech(*script):
    """Return a WAV file. A string in `script` is spoken, and a number is seconds of silence."""
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 22050, 0, "NONE", ""))
        for item in script:
            if isinstance(item, str):
                command = [find_program("espeak-ng"), "-v", "en-us", "-s", "140", "--stdout", item]
                file.writeframes(subprocess.check_output(command)[44:])
            else:
                file.writeframes(bytes(2 * 22050 * item))
    return buffer.getvalue()


def make_video(wav_data):
    av = pytest.importorskip("av")
    with (
        av.open(buffer := io.BytesIO(), "w", format="mp4") as file,
        av.open(io.BytesIO(wav_data)) as wav,
    ):
        video, audio = file.add_stream("mpeg4", 1), file.add_stream("aac", 22050)
        for _ in range(3):
            file.mux(video.encode(av.VideoFrame.from_image(make_quadrants(640, 480))))
        for frame in wav.decode(audio=0):
            file.mux(audio.encode(frame))
        file.mux([*video.encode(), *audio.encode()])
    return buffer.getvalue()


@pytest.mark.slow
@pytest.mark.model
async def test_transcript_is_cached_across_agents(whisper, tmp_path):
    database_url, wav_data = (
        f"sqlite:///{tmp_path}/runs.db",
        make_speech("The meeting is on Monday morning."),
    )
    unused = SpeechToText(whisper.model)
    for describer in (whisper, unused):
        assert (
            "monday morning"
            in (
                await get_described_turn(describer, wav_data, database_url=database_url)
            ).text.lower()
        )
    assert unused._processor_and_model is None


@pytest.mark.slow
@pytest.mark.model
async def test_speech_after_thirty_seconds_is_transcribed(whisper):
    wav_data = make_speech(
        "Please remember to bring the report.", 32, "This is the end of the story."
    )
    text = (await get_described_turn(whisper, wav_data)).text.lower()
    assert "report" in text and "story" in text


@pytest.mark.slow
@pytest.mark.model
async def test_video_transcript_is_sent_with_its_frames(whisper):
    turn = await get_described_turn(
        whisper, make_video(make_speech("The meeting is on Monday morning.")), image_support="yes"
    )
    assert "monday morning" in turn.text.lower() and turn.media


@pytest.mark.slow
@pytest.mark.model
async def test_silent_audio_is_not_transcribed(whisper):
    assert "(silence)" in (await get_described_turn(whisper, make_speech(2))).text


async def test_custom_describer_receives_no_metadata():
    received = []
    await get_described_turn(lambda r: received.append(r.data) or "A photo.", make_tagged_photo())
    assert len(received) == 1 and SECRET.encode() not in received[0]
