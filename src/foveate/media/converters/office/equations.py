"""Converts Office Math (OMML) and MathML equations to LaTeX with Unicode symbols."""

from collections import Counter

from foveate.media.converters.office.package import Element, M, W, get_local_name
from foveate.media.converters.office.symbols import decode_symbols

# Each template is formatted with the converted children, by name for OMML and by index for MathML.
_OMML_TEMPLATES = {
    "f": r"\frac{{{num}}}{{{den}}}",
    "sSup": "{e}^{{{sup}}}",
    "sSub": "{e}_{{{sub}}}",
    "sSubSup": "{e}_{{{sub}}}^{{{sup}}}",
    "sPre": "{{}}_{{{sub}}}^{{{sup}}}{e}",
    "func": "{fName} {e}",
    "limLow": "{e}_{{{lim}}}",
    "limUpp": "{e}^{{{lim}}}",
    "borderBox": r"\boxed{{{e}}}",
}
_MATHML_TEMPLATES = {
    "mfrac": r"\frac{{{0}}}{{{1}}}",
    "msup": "{0}^{{{1}}}",
    "msub": "{0}_{{{1}}}",
    "msubsup": "{0}_{{{1}}}^{{{2}}}",
    "mover": r"\overset{{{1}}}{{{0}}}",
    "munder": "{0}_{{{1}}}",
    "munderover": "{0}_{{{1}}}^{{{2}}}",
    "mroot": r"\sqrt[{1}]{{{0}}}",
}
_ACCENTS = {
    "\u0302": "hat",
    "\u0303": "tilde",
    "\u0304": "bar",
    "\u0305": "bar",
    "\u0307": "dot",
    "\u0308": "ddot",
    "\u20d7": "vec",
}
_BRACE_ESCAPES = str.maketrans({"{": r"\{", "}": r"\}"})


def format_omml(element: Element, unconverted: Counter[str]) -> str:
    """Return an m:oMath element, or one of its descendants, as LaTeX without delimiters."""
    name = get_local_name(element)
    if name in ("t", "delText"):
        return (element.text or "").translate(_BRACE_ESCAPES)
    if name == "sym":
        return decode_sym_element(element, unconverted)
    if name.endswith("Pr"):
        return ""
    children = [(get_local_name(child), format_omml(child, unconverted)) for child in element]
    parts = dict.fromkeys(("e", "num", "den", "sub", "sup", "deg", "lim", "fName"), "")
    parts.update(children)
    items = [text for child_name, text in children if child_name in ("e", "mr")]

    def get_property(property_name: str, default: str = "") -> str:
        match = element.find(f"{M}{name}Pr/{M}{property_name}")
        return default if match is None else match.get(M + "val", default)

    if name == "f" and get_property("type") == "noBar":
        return rf"{{{parts['num']} \atop {parts['den']}}}"
    if template := _OMML_TEMPLATES.get(name):
        return template.format_map(parts)
    match name:
        case "rad":
            degree = f"[{parts['deg']}]" if parts["deg"] else ""
            return rf"\sqrt{degree}{{{parts['e']}}}"
        case "nary":
            limits = (f"{m}{{{parts[k]}}}" for m, k in (("_", "sub"), ("^", "sup")) if parts[k])
            return f"{get_property('chr', '∫')}{''.join(limits)} {{{parts['e']}}}"
        case "d":
            start, end = get_property("begChr", "("), get_property("endChr", ")")
            body = get_property("sepChr", "|").join(items)
            return start.translate(_BRACE_ESCAPES) + body + end.translate(_BRACE_ESCAPES)
        case "acc":
            accent = get_property("chr", "\u0302")
            command = _ACCENTS.get(accent, f"overset{{{accent}}}")
            return rf"\{command}{{{parts['e']}}}"
        case "bar":
            return rf"\{'over' if get_property('pos') == 'top' else 'under'}line{{{parts['e']}}}"
        case "groupChr":
            side = "over" if get_property("pos") == "top" else "under"
            return rf"\{side}set{{{get_property('chr', '⏟')}}}{{{parts['e']}}}"
        case "mr":
            return " & ".join(items)
        case "m" | "eqArr":
            return _format_matrix(items)
    text = "".join(text for _, text in children)
    if element.tag in (W + "del", W + "moveFrom") and text:
        return f"[deleted: {text}]"
    return f"[inserted: {text}]" if element.tag in (W + "ins", W + "moveTo") and text else text


def decode_sym_element(element: Element, unconverted: Counter[str]) -> str:
    """Return the character of a w:sym element."""
    try:
        character = chr(int(element.get(W + "char", ""), 16)).encode().decode()
    except (ValueError, OverflowError):
        unconverted["symbol font character"] += 1
        return "\ufffd"
    return decode_symbols(character, element.get(W + "font", ""), unconverted)


def format_mathml(element: Element) -> str:
    """Return a MathML element as LaTeX without delimiters."""
    name = get_local_name(element)
    if name.startswith("annotation"):
        return ""
    children = [format_mathml(child) for child in element]
    if template := _MATHML_TEMPLATES.get(name):
        return template.format(*children, "", "", "")
    match name:
        case "msqrt":
            return rf"\sqrt{{{''.join(children)}}}"
        case "mfenced":
            return element.get("open", "(") + ",".join(children) + element.get("close", ")")
        case "mtr":
            return " & ".join(children)
        case "mtable":
            return _format_matrix(children)
        case "mmultiscripts":
            scripts, output, index = "", "".join(children[:1]), 0
            for child, text in list(zip(element, children, strict=True))[1:]:
                if get_local_name(child) == "mprescripts":
                    output, scripts, index = output + scripts, "{}", 0
                    continue
                scripts += f"{'_^'[index % 2]}{{{text}}}" if text else ""
                index += 1
            return scripts + output if scripts.startswith("{}") else output + scripts
    return (element.text or "").strip().translate(_BRACE_ESCAPES) + "".join(children)


def _format_matrix(rows: list[str]) -> str:
    return r"\begin{matrix}" + r" \\ ".join(rows) + r"\end{matrix}"
