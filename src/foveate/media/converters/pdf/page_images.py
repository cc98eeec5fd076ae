"""Renders pages as images."""

import contextlib

import pypdfium2 as pdfium

from foveate.media import limits, pixels
from foveate.media.converters.pdf.document import open_page
from foveate.media.rendition_builder import Box, RenditionBuilder, Size

_MIN_LONG_SIDE = 1600
_PIXELS_PER_POINT = 2


def can_fit_page_images(builder: RenditionBuilder, count: int) -> bool:
    """Estimate whether `count` images of the size of the first page fit in `builder`."""
    size = _get_render_size(builder, (0, 0, builder.ref.width or 612, builder.ref.height or 792))
    return pixels.count_images_that_fit(builder, size, count) == count


def _get_render_size(builder: RenditionBuilder, box: Box) -> Size:
    width, height = box[2] - box[0], box[3] - box[1]
    scale = max(_PIXELS_PER_POINT, _MIN_LONG_SIDE / max(width, height))
    return pixels.get_fitted_size(builder, width * scale, height * scale)


def add_page_image(
    builder: RenditionBuilder, document: pdfium.PdfDocument, number: int, label: str
) -> None:
    """Add an image of page `number`, or of its selected region, with `label`.

    Raises:
        MediaLimitError: If the image does not fit, or an embedded image has too many pixels.
    """
    with open_page(document, number) as page:
        for embedded_image in page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE]):
            limits.check_pixels(*embedded_image.get_px_size())
        width, height = page.get_size()
        box = left, top, right, bottom = builder.get_selected_region(width, height)
        size = _get_render_size(builder, box)
        # Explicit placement gives exactly the fitted size, whereas `page.render` rounds it.
        x_scale, y_scale = size[0] / (right - left), size[1] / (bottom - top)
        x_scale, y_scale = min(x_scale, 2**24 / width), min(y_scale, 2**24 / height)
        placement = map(round, (-left * x_scale, -top * y_scale, width * x_scale, height * y_scale))
        with contextlib.closing(
            pdfium.PdfBitmap.new_native(*size, pdfium.raw.FPDFBitmap_BGR)
        ) as canvas:
            canvas.fill_rect((255, 255, 255, 255), 0, 0, *size)
            render_arguments = (canvas, page, *placement, 0, pdfium.raw.FPDF_ANNOT)
            pdfium.raw.FPDF_RenderPageBitmap(*render_arguments)
            if document.formenv:
                pdfium.raw.FPDF_FFLDraw(document.formenv, *render_arguments)
            image = canvas.to_pil()
    pixels.add_image(builder, image, box, label)
