"""The label that precedes an image."""

import io

from PIL import Image

from foveate import attach, prepare_content


async def test_page_with_another_size_is_not_labelled_as_a_crop():
    pages, buffer = [Image.new("RGB", size) for size in ((64, 64), (96, 64))], io.BytesIO()
    pages[0].save(buffer, "TIFF", save_all=True, append_images=pages[1:])
    prepared = await prepare_content([attach(buffer.getvalue())], model="openai:gpt-4o")
    assert prepared.parts[2].endswith(", page 2 of 2]")
