"""Small PDFs that take a converter unbounded time or memory."""

import zlib


def build_pdf(content, resources=b"", extra_objects=(), content_filter=b""):
    objects = [
        b"<< /Type /Catalog /Pages 2 0 R >>",
        b"<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        b"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] /Contents 4 0 R /Resources << "
        b"/Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> %s >> >>"
        % resources,
        build_stream(content, content_filter),
        *extra_objects,
    ]
    data, offsets = b"%PDF-1.7\n", []
    for number, body in enumerate(objects, 1):
        offsets.append(len(data))
        data += b"%d 0 obj\n%s\nendobj\n" % (number, body)
    table = b"".join(b"%010d 00000 n \n" % offset for offset in offsets)
    count = len(objects) + 1
    trailer = b"trailer\n<< /Size %d /Root 1 0 R >>\nstartxref\n%d\n%%%%EOF" % (count, len(data))
    return data + b"xref\n0 %d\n0000000000 65535 f \n" % count + table + trailer


def build_stream(data, entries=b""):
    return b"<< /Length %d %s >>\nstream\n%s\nendstream" % (len(data), entries, data)


def make_ordinary_pdf(text="The total is 42."):
    return build_pdf(b"BT /F 12 Tf 72 700 Td (%s) Tj ET" % text.encode())


def make_slow_pdf():
    """Fill the page many times with a blend mode, which takes minutes to render."""
    fills = b"/G gs 0.9 0.9 0.9 rg " + b"0 0 612 792 re f " * 20_000
    resources = b"/ExtGState << /G << /ca 0.5 /BM /Multiply >> >>"
    return build_pdf(zlib.compress(fills), resources, content_filter=b"/Filter /FlateDecode")


def make_nested_forms_pdf(depth=9):
    """Each form draws the next one ten times, so parsing the page exhausts memory."""
    forms = []
    for level in range(depth):
        is_last = level == depth - 1
        resources = b"" if is_last else b"/Resources << /XObject << /X %d 0 R >> >>" % (level + 6)
        content = b"0 0 9 9 re f" if is_last else b"/X Do " * 10
        forms.append(build_stream(content, b"/Subtype /Form /BBox [0 0 612 792] " + resources))
    return build_pdf(b"/X Do", b"/XObject << /X 5 0 R >>", forms)


def make_double_flate_pdf(mebibytes=600):
    compressor = zlib.compressobj(1)
    chunks = [compressor.compress(b" " * 2**20) for _ in range(mebibytes)]
    content = zlib.compress(b"".join(chunks) + compressor.flush())
    return build_pdf(content, content_filter=b"/Filter [/FlateDecode /FlateDecode]")
