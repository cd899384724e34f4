"""Where a `$ref` leads within one schema document."""

from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from jaxir.schema.limits import UnenforceableError, spend

Path = tuple[str | int, ...]

_ROOT = "https://schema.invalid/"
DATA = {"const", "default", "enum", "examples"}
MAPS = {"$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties"}


def pointer(path: Path) -> str:
    return "#" + "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in path)


class Document:
    def __init__(self, root: Any) -> None:
        self.root = root
        dialect = str(root.get("$schema")) if isinstance(root, dict) else ""
        newer = 2019 if "2019-09" in dialect else 2020
        self.draft = next((number for number in range(3, 8) if f"draft-0{number}" in dialect), newer)
        self._bases: dict[Path, str] = {(): _ROOT}
        self._named: dict[str, Path] = {_ROOT: ()}
        self._index(root, (), _ROOT)

    def at(self, path: Path) -> Any:
        value = self.root
        for step in path:
            value = value[step]
        return value

    def resolve(self, reference: str, source: Path) -> Path:
        spend(20)
        while source not in self._bases:
            source = source[:-1]
        address, fragment = _join(self._bases[source], reference)
        if address not in self._named:
            raise UnenforceableError(f"{reference!r} is remote, and nothing is fetched")
        if f"{address}#{fragment}" in self._named:
            return self._named[f"{address}#{fragment}"]
        path, (anchor, *steps) = self._named[address], fragment.split("/")
        try:
            if anchor:
                raise LookupError
            for step in steps:
                name = step.replace("~1", "/").replace("~0", "~")
                path += (int(name) if isinstance(self.at(path), list) else name,)
            self.at(path)
        except (LookupError, TypeError, ValueError):
            raise UnenforceableError(f"{reference!r} is not in the schema") from None
        return path

    def _index(self, value: Any, path: Path, base: str) -> None:
        if isinstance(value, list):
            for index, item in enumerate(value):
                self._index(item, (*path, index), base)
        if not isinstance(value, dict):
            return
        spend(2 + len(value))
        identifier = value.get("id" if self.draft <= 4 else "$id")
        if isinstance(identifier, str) and not (path and self.draft <= 7 and "$ref" in value):
            base, anchor = _join(base, identifier)
            self._bases[path] = base
            self._named.setdefault(base, path)
            if anchor and not anchor.startswith("/"):
                self._named.setdefault(f"{base}#{anchor}", path)
        for keyword, child in value.items():
            if keyword in ("$anchor", "$dynamicAnchor"):
                self._named.setdefault(f"{base}#{child}", path)
            elif keyword in MAPS and isinstance(child, dict):
                for name, schema in child.items():
                    self._index(schema, (*path, keyword, name), base)
            elif keyword not in DATA:
                self._index(child, (*path, keyword), base)


def _join(base: str, reference: str) -> tuple[str, str]:
    """The address and the fragment that a reference names."""
    try:
        address, fragment = urldefrag(reference)
        return urljoin(base, address), unquote(fragment)
    except ValueError:
        raise UnenforceableError(f"{reference!r} is not a URI") from None
