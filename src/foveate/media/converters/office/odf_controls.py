"""Computes the displayed value of OpenDocument form controls and form fields."""

from foveate.media.converters.office.odf_styles import get_attribute
from foveate.media.converters.office.package import Element, get_local_name, is_true, parse_integer


def format_control(control: Element) -> str:
    """Return the state, the value and the label of a form control."""
    name, label = get_local_name(control), get_attribute(control, "label")
    if name == "checkbox":
        state = get_attribute(control, "current-state") or get_attribute(control, "state")
        return f"{'☑' if state == 'checked' else '☐'} {label}".strip()
    if name == "radio":
        return f"{'◉' if _is_selected(control) else '○'} {label}".strip()
    if name == "listbox":
        options = control.findall("{*}option")
        current = [o for o in options if is_true(get_attribute(o, "current-selected"))]
        return ", ".join(
            get_attribute(o, "label") for o in current or filter(_is_selected, options)
        )
    if name in ("password", "hidden"):
        return ""
    return (
        label
        or get_attribute(control, "current-value")
        or get_attribute(control, "value")
        or " ".join("".join(map(str, p.itertext())) for p in control.iterfind("{*}p"))
    )


def format_fieldmark(fieldmark: Element) -> str:
    """Return the value of a check box or a drop-down list that was imported from Word."""
    parameters = [(get_attribute(p, "name"), get_attribute(p, "value")) for p in fieldmark]
    if get_attribute(fieldmark, "type").endswith("FORMCHECKBOX"):
        return "☑" if ("Checkbox_Checked", "true") in parameters else "☐"
    entries = [value for name, value in parameters if name == "Dropdown_ListEntry"]
    return "".join(entries[parse_integer(dict(parameters).get("Dropdown_Selected")) :][:1])


def _is_selected(element: Element) -> bool:
    return is_true(get_attribute(element, "current-selected") or get_attribute(element, "selected"))
