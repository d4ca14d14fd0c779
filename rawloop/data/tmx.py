"""Translation memories in TMX, as one record for each translation unit, with a field for each language."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, iterparse

from rawloop.data.files import open_bytes
from rawloop.errors import UsageError

XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
MARKUP = ("bpt", "ept", "it", "ph", "ut")  # these hold the original document's codes, not its text


def read_tmx(path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """A language is named without its region, as `en`, unless the file has it for several regions, as `en-gb`."""
    codes = {code for unit in _units(path) for code in unit}
    regions = Counter(code.partition("-")[0] for code in codes if "-" in code)
    names = {code: code if regions[code.partition("-")[0]] > 1 else code.partition("-")[0] for code in codes}
    for number, unit in enumerate(_units(path), 1):
        yield f"{path}, unit {number}", dict.fromkeys(sorted(names.values()), "") | {names[c]: unit[c] for c in unit}


def _units(path: Path) -> Iterator[dict[str, str]]:
    try:
        with open_bytes(path) as file:
            body = None
            for event, element in iterparse(file, events=("start", "end")):
                if event == "start" and _name(element) == "body":
                    body = element
                elif event == "end" and _name(element) == "tu":
                    variants = (variant for variant in element if _name(variant) == "tuv")
                    yield {_language(variant): "".join(map(_text, variant.iterfind("{*}seg"))) for variant in variants}
                    (element if body is None else body).clear()  # so that memory does not grow with the file
    except (ParseError, ValueError, RecursionError, OSError, EOFError) as error:
        raise UsageError(f"Cannot read {path} as TMX: {error}.") from None


def _name(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def _language(variant: Element) -> str:
    return (variant.get(XML_LANG) or variant.get("lang") or "").lower().replace("_", "-")


def _text(element: Element) -> str:
    inner = (("" if _name(child) in MARKUP else _text(child)) + (child.tail or "") for child in element)
    return (element.text or "") + "".join(inner)
