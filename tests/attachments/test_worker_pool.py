"""Expensive files are converted in worker processes, which bound their time and memory."""

import asyncio
import io
import os
import subprocess
import sys
import textwrap
import time
from contextlib import suppress

import psutil
import pytest
from PIL import Image as PillowImage

from foveate import (
    Agent,
    File,
    Image,
    MediaLimitError,
    MediaPolicy,
    MockLLM,
    attach,
    prepare_content,
    tool,
)
from foveate.attachments.conversion_runner import ConversionRunner
from foveate.media.worker_pool import WorkerLimits, get_worker_pool
from tests.attachments.expensive_files import (
    make_double_flate_pdf,
    make_nested_forms_pdf,
    make_ordinary_pdf,
    make_slow_pdf,
)
from tests.media.samples import make_pdf
from tests.support.fixtures import get_text, get_tool_results, make_call, make_image
from tests.support.services import wait_until

MEBIBYTE = 2**20
LIMITS = WorkerLimits(seconds=100, memory_bytes=1024 * MEBIBYTE)


def list_workers(parent=None):
    workers = []
    for child in (parent or psutil.Process()).children():
        with suppress(psutil.Error):
            workers += [child] if "foveate.media.worker_main" in child.cmdline() else []
    return workers


def measure_worker_memory():
    total = 0
    for worker in list_workers():
        with suppress(psutil.Error):
            total += worker.memory_info().rss
    return total


async def measure_peak_worker_memory(awaitable):
    task, peak = asyncio.ensure_future(awaitable), 0
    while not task.done():
        peak = max(peak, measure_worker_memory())
        await asyncio.wait([task], timeout=0.02)
    return peak, task.result()


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def run_in_worker(function, *arguments, limits=LIMITS):
    pool = get_worker_pool()
    return await pool.run_function(function, *arguments, limits=limits, estimated_bytes=0)


def run_script(tmp_path, source):
    (tmp_path / "report.pdf").write_bytes(make_ordinary_pdf())
    (tmp_path / "script.py").write_text(textwrap.dedent(source))
    result = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=200
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


async def test_worker_is_reused_and_inherits_no_secret(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "secret")
    for worker in list_workers():
        worker.kill()
    # A killed process is a zombie before its last thread exits, and only then can it be reaped.
    wait_until(lambda: not any(worker.is_alive for worker in list(get_worker_pool()._workers)))
    pids = {await run_in_worker(os.getpid) for _ in range(3)}
    assert len(pids) == 1 and os.getpid() not in pids
    assert await run_in_worker(os.getenv, "ANTHROPIC_API_KEY") is None


async def test_crash_becomes_a_limit_error_and_the_next_call_works():
    with pytest.raises(MediaLimitError) as caught:
        await run_in_worker(os.abort)
    assert caught.value.scope == "conversion_crash"
    assert await run_in_worker(len, b"abc") == 3


async def test_cancellation_kills_only_that_worker():
    pid = await run_in_worker(os.getpid)
    task = asyncio.create_task(run_in_worker(time.sleep, 200))
    while not get_worker_pool()._running_calls:
        await asyncio.sleep(0.01)
    other_pid = await run_in_worker(os.getpid)
    process = psutil.Process(pid)
    task.cancel()
    await asyncio.wait([task])
    wait_until(lambda: has_exited(process))
    assert other_pid != pid and not has_exited(psutil.Process(other_pid))


async def test_slow_user_file_raises_once_and_stores_nothing(monkeypatch):
    calls, convert = [], ConversionRunner.convert_attachment
    monkeypatch.setattr(
        ConversionRunner, "convert_attachment", lambda *args: calls.append(1) or convert(*args)
    )
    agent = Agent(MockLLM([]), media=MediaPolicy(max_conversion_seconds=3))
    with pytest.raises(MediaLimitError, match="max_conversion_seconds=3") as caught:
        await agent.run(attach(make_slow_pdf()))
    assert (caught.value.scope, len(calls)) == ("conversion_seconds", 1)
    assert await agent.store.list_runs() == []


async def test_expensive_tool_file_is_a_placeholder_and_is_not_converted_again(monkeypatch):
    @tool(idempotent=True)
    def download():
        return File.from_bytes(make_nested_forms_pdf())

    model = MockLLM([make_call("download"), "Done.", "Again."])
    policy = MediaPolicy(max_conversion_memory_bytes=200 * MEBIBYTE)
    agent = Agent(model, tools=[download], media=policy)
    result = await agent.run("Go.")
    assert result.status == "success" and [n.code for n in result.notices] == ["policy"]
    assert "max_conversion_memory_bytes" in get_tool_results(model.requests[-1])[0][1]
    monkeypatch.delattr(ConversionRunner, "convert_attachment")
    assert (await agent.run("More.", runs=result.runs)).answer == "Again."
    assert get_tool_results(model.requests[-1]) == get_tool_results(model.requests[-2])


async def test_other_tenants_finish_while_one_tenant_converts_slow_files():
    model = MockLLM(lambda request: "Done.")
    agent = Agent(model)
    slow_runs = [
        asyncio.create_task(agent.run(attach(make_slow_pdf()), tenant_id="slow")) for _ in range(2)
    ]
    while sum(time.monotonic() - c.started_at > 0.5 for c in get_worker_pool()._running_calls) < 2:
        await asyncio.sleep(0.05)
    assert (await agent.run("Hello.", tenant_id="other")).answer == "Done."
    assert (await agent.run(attach(make_ordinary_pdf()), tenant_id="other")).answer == "Done."
    assert "The total is 42." in get_text(model.requests[-1])
    assert not any(run.done() for run in slow_runs)
    for run in slow_runs:
        run.cancel()
    await asyncio.wait(slow_runs)


async def test_image_count_is_checked_before_any_image_is_decoded(monkeypatch):
    monkeypatch.delattr(ConversionRunner, "convert_attachment")
    with pytest.raises(MediaLimitError) as caught:
        await Agent(MockLLM([])).run([make_image(seed, size=(32, 32)) for seed in range(25)])
    assert (caught.value.scope, caught.value.actual) == ("message_count", 25)


@pytest.mark.slow
@pytest.mark.parametrize("make_file", [make_nested_forms_pdf, make_double_flate_pdf])
async def test_total_memory_is_bounded_while_another_tenant_is_served(make_file):
    policy = MediaPolicy(max_conversion_memory_bytes=500 * MEBIBYTE)
    agent, data = Agent(MockLLM(lambda request: "Done."), media=policy), make_file()
    runs = [agent.run(attach(data), tenant_id=f"tenant{number}") for number in range(4)]
    runs += [agent.run(attach(make_ordinary_pdf()), tenant_id="other"), agent.run("Hello.")]
    peak, results = await measure_peak_worker_memory(asyncio.gather(*runs, return_exceptions=True))
    assert [error.scope for error in results[:4]] == ["conversion_memory_bytes"] * 4
    assert [result.answer for result in results[4:]] == ["Done."] * 2
    # The bound for busy workers is the limit plus 512 MiB. The rest is for idle ones and polling.
    assert peak < (500 + 512 + 400) * MEBIBYTE


@pytest.mark.slow
async def test_small_pdf_does_not_wait_for_40_large_ones():
    large_pdf = attach(make_pdf(["Large"]) + b"%" + bytes(50 * MEBIBYTE) + b"\n%%EOF\n")
    model = "anthropic:claude-sonnet-4-6"
    large_jobs = [asyncio.create_task(prepare_content(large_pdf, model=model)) for _ in range(40)]

    async def serve_other_tenant():
        await asyncio.wait(large_jobs, return_when=asyncio.FIRST_COMPLETED)
        agent = Agent(MockLLM(["Done."]))
        await agent.run(attach(make_ordinary_pdf()), tenant_id="other")
        pending_count = sum(not job.done() for job in large_jobs)
        await asyncio.gather(*large_jobs)
        return pending_count

    peak, pending_count = await measure_peak_worker_memory(serve_other_tenant())
    assert pending_count > 0 and peak < 1400 * MEBIBYTE


@pytest.mark.slow
async def test_concurrent_large_images_are_queued():
    def make_large_png(gray_level):
        image = PillowImage.new("RGB", (12_600, 9_450), (gray_level,) * 3)
        image.save(buffer := io.BytesIO(), "PNG", compress_level=1)
        return Image.from_bytes(buffer.getvalue())

    images = [make_large_png(gray_level) for gray_level in range(3)] * 2
    jobs = (prepare_content(image, model="anthropic:claude-sonnet-4-6") for image in images)
    peak, results = await measure_peak_worker_memory(asyncio.gather(*jobs))
    assert all(result.parts[1].width < 2000 for result in results)
    assert peak < 1400 * MEBIBYTE


@pytest.mark.slow
def test_pool_works_without_a_main_guard_in_a_daemon_and_after_fork(tmp_path):
    source = """
        import asyncio, multiprocessing, os
        from foveate import attach, prepare_content_sync

        def convert(label):
            prepared = prepare_content_sync(attach("report.pdf"), model="deepseek:deepseek-chat")
            print(label, "42" in str(prepared.parts), flush=True)

        async def run_like_a_notebook():
            convert("notebook")

        convert("script")
        asyncio.run(run_like_a_notebook())
        daemon = multiprocessing.get_context("fork").Process(
            target=convert, args=("daemon",), daemon=True
        )
        daemon.start()
        daemon.join()
        convert("parent")
    """
    labels = ["script", "notebook", "daemon", "parent"]
    assert run_script(tmp_path, source) == [word for label in labels for word in (label, "True")]


@pytest.mark.slow
def test_screenshots_photos_and_short_text_do_not_start_the_pool(tmp_path):
    source = """
        import psutil
        from PIL import Image
        from foveate import Agent, MockLLM, attach

        Image.new("RGB", (2560, 1600)).save("screen.png")
        Image.new("RGB", (4032, 3024)).save("photo.jpg")
        files = [attach("screen.png"), attach("photo.jpg"), attach(b"a,b\\n1,2", name="a.csv")]
        print(Agent(MockLLM(["Done."])).run_sync(files).status, len(psutil.Process().children()))
    """
    assert run_script(tmp_path, source) == ["success", "0"]


@pytest.mark.slow
def test_busy_worker_exits_when_its_parent_is_killed(tmp_path):
    (tmp_path / "slow.pdf").write_bytes(make_slow_pdf())
    source = "from foveate import *; Agent(MockLLM([])).run_sync(attach('slow.pdf'))"
    with psutil.Popen([sys.executable, "-c", source], cwd=tmp_path) as parent:
        wait_until(lambda: any(w.cpu_times().user > 1.5 for w in list_workers(parent)))
        workers = list_workers(parent)
        parent.kill()
    wait_until(lambda: all(map(has_exited, workers)))
