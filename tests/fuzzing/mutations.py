"""Mutates a file inside its containers, so that the mutation reaches the parser under test.

A random byte in a ZIP package only breaks a checksum, and one in XML only breaks the syntax.
"""

import copy
import io
import json
import re
import zipfile

import olefile
from lxml import etree

_NUMBERS = (0, 1, -1, 2, 60, 255, 1000, 16_385, 65_536, 2**20, 2**31, -(2**31), 2**63, 10**30)
_TEXTS = (
    *map(str, _NUMBERS),
    *("", " ", "x", "1.5", "1,5", ".", "-", "1e400", "1e-400", "NaN", "INF", "50%", "12pt", "²"),
    *("true", "A1:XFD1048576", "0000-00-00", "2024-01-01T24:00:00", "P9999999999D", "../", "é😀"),
)
_JSON_VALUES = (*_NUMBERS, None, True, 0.5, 1e308, "", "x", "\0", "\ud83d", [], {}, [None], [[]])
_WINDOW_BYTES = 2000
_TEXT_TOKEN = re.compile(rb"\d+|[A-Za-z]+|.", re.S)
_XML_PARSER = etree.XMLParser(resolve_entities=False)


def mutate_file(data, rng):
    """Return `data` with one mutation that suits its format."""
    if data.startswith(b"PK\x03\x04"):
        return _mutate_zip(data, rng)
    if data.startswith(olefile.MAGIC):
        return _mutate_compound_file(data, rng)
    try:
        if data.startswith((b"<?xml", b"<")) and not data.startswith(b"<!doctype"):
            return _mutate_xml(data, rng)
        if data.startswith((b"{", b"[")):
            return _mutate_json(data, rng)
    except (etree.LxmlError, ValueError, RecursionError):
        pass
    return mutate_bytes(data, rng) if b"\0" in data else mutate_text(data, rng)


def mutate_bytes(data, rng):
    """Overwrite one integer. The length is unchanged, so the offsets of records remain valid."""
    if not data:
        return data
    # Most of a binary document is padding, so an offset near a non-zero byte is preferred.
    offsets = [rng.randrange(len(data)) for _ in range(8)]
    offset = next((i for i in offsets if any(data[i : i + 4])), offsets[0])
    size = min(rng.choice([1, 1, 2, 4]), len(data) - offset)
    value = rng.choice([*_NUMBERS, data[offset] + 1, data[offset] - 1, rng.getrandbits(32)])
    return data[:offset] + (value % 256**size).to_bytes(size, "little") + data[offset + size :]


def mutate_text(data, rng):
    """Delete, repeat, copy or replace a few words, numbers or punctuation characters."""
    offset = rng.randrange(0, len(data) or 1, _WINDOW_BYTES)
    tokens = _TEXT_TOKEN.findall(data, offset, offset + _WINDOW_BYTES) or [b""]
    start, other, length = rng.randrange(len(tokens)), rng.randrange(len(tokens)), rng.randint(1, 9)
    match rng.randrange(5):
        case 0:
            del tokens[start : start + length]
        case 1:
            tokens[start:start] = tokens[start : start + length] * rng.choice([1, 2, 30, 400])
        case 2:
            tokens[start:start] = tokens[other : other + length]
        case 3:
            tokens[start] = rng.choice(_TEXTS).encode()
        case 4:
            indexes = [index for index, token in enumerate(tokens) if token.isdigit()]
            tokens[rng.choice(indexes or [start])] = b"%d" % rng.choice(_NUMBERS)
    return data[:offset] + b"".join(tokens)[: 10 * _WINDOW_BYTES] + data[offset + _WINDOW_BYTES :]


def _mutate_zip(data, rng):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    if not parts:
        return data
    # The parts that contain the document's content are the ones with the most code behind them.
    weights = [9 if re.search(r"content\.|document\.|\d\.", name) else 1 for name in parts]
    [name] = rng.choices(list(parts), weights)
    if rng.random() > 0.04:
        parts[name] = mutate_file(parts[name], rng)
    elif rng.random() > 0.5:
        parts[name] = b""
    else:
        del parts[name]
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in parts.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()


def _mutate_compound_file(data, rng):
    with olefile.OleFileIO(buffer := io.BytesIO(data), write_mode=True) as file:
        # A name that starts with a control character is metadata, which no reader opens.
        paths = [path for path in file.listdir() if path[-1] >= " " and file.get_size(path)]
        [path] = rng.choices(paths, [file.get_size(path) ** 0.5 for path in paths])
        file.write_stream(path, mutate_bytes(file.openstream(path).read(), rng))
        return buffer.getvalue()


def _mutate_xml(data, rng):
    root = etree.fromstring(data, _XML_PARSER)
    elements_by_tag = {}
    for element in root.iter(etree.Element):
        elements_by_tag.setdefault(element.tag, []).append(element)
    # Choosing the tag first gives a rare element the same chance as a frequent one.
    element, other = (rng.choice(rng.choice(list(elements_by_tag.values()))) for _ in range(2))
    operation, key = rng.randrange(9), rng.choice(element.keys() or [None])
    if operation < 3 and key:
        element.set(key, rng.choice([*_TEXTS, *other.values()]))
    elif operation == 3 and key:
        element.set(key, mutate_text(element.get(key).encode(), rng).decode(errors="replace"))
    elif operation == 4 and key:
        del element.attrib[key]
    elif operation == 5 and element is not root:
        element.getparent().remove(element)
    elif operation == 6 and element is not root:
        element.addnext(copy.deepcopy(element))
    elif operation == 7:
        element.append(copy.deepcopy(other))
    else:
        element.text = rng.choice(_TEXTS)
    return etree.tostring(root)


def _mutate_json(data, rng):
    holder = [json.loads(data)]
    slots = list(iterate_json_slots(holder))
    (container, key), (other_container, other_key) = rng.choice(slots), rng.choice(slots)
    operation, value = rng.randrange(6), container[key]
    if operation == 0 and container is not holder:
        del container[key]
    elif operation == 1:
        container[key] = copy.deepcopy(other_container[other_key])
    elif operation == 2 and isinstance(value, str):
        container[key] = mutate_text(value.encode(errors="replace"), rng).decode(errors="replace")
    elif operation == 3 and isinstance(value, list) and value:
        value.insert(rng.randrange(len(value)), rng.choice(value))
    else:
        container[key] = rng.choice(_JSON_VALUES)
    return json.dumps(holder[0]).encode()


def iterate_json_slots(value):
    """Yield the container and the key or index of each value below `value`."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from iterate_json_slots(value[key])
