"""Reads the keywords of a JSON Schema into shapes."""

from itertools import islice
from typing import Any

from jaxir.errors import SchemaError
from jaxir.schema.assertions import SIZES, read_count, read_enum, read_names, read_pattern, read_scalar
from jaxir.schema.limits import SizeError, UnenforceableError, blame, spend
from jaxir.schema.numbers import Number
from jaxir.schema.references import Document, Path, pointer
from jaxir.schema.shapes import (
    EVERYTHING,
    NOTHING,
    Array,
    Constant,
    Extras,
    Node,
    Object,
    Shape,
    Shapes,
    String,
    Term,
    as_loose,
    either,
    is_inhabited,
    is_possible,
    meet,
    restricted,
    shapes_of,
)
from jaxir.schema.subtraction import one_of, subtract

_TYPES: dict[str, Shapes] = {
    "null": (Constant("null"),),
    "boolean": (Constant("true"), Constant("false")),
    "integer": (Number(integer=True),),
    "number": (Number(),),
    "string": (String(),),
    "array": (Array(),),
    "object": (Object(),),
}
_NUMBER, _SCHEMA = (int, float), (dict, bool)
# The type of each constraint's value, in the order in which constraints apply.
_CONSTRAINTS: dict[str, tuple[type, ...]] = {
    "type": (str, list),
    **{end + size: _NUMBER for size in SIZES for end in ("min", "max")},
    **dict.fromkeys(["minimum", "maximum", "multipleOf"], _NUMBER),
    **dict.fromkeys(["exclusiveMinimum", "exclusiveMaximum"], (*_NUMBER, bool)),
    **dict.fromkeys(["pattern", "format"], (str,)),
    "prefixItems": (list,),
    "items": (*_SCHEMA, list),
    "uniqueItems": (bool,),
    "contains": _SCHEMA,
    "properties": (dict,),
    "patternProperties": (dict,),
    "additionalProperties": _SCHEMA,
    "propertyNames": _SCHEMA,
    "required": (list,),
    "enum": (list,),
    "const": (),
    "$ref": (str,),
    "allOf": (list,),
    "anyOf": (list,),
    "oneOf": (list,),
    "if": _SCHEMA,
    "not": _SCHEMA,
    **dict.fromkeys(["dependencies", "dependentRequired", "dependentSchemas"], (dict,)),
    **dict.fromkeys(["unevaluatedItems", "unevaluatedProperties"], _SCHEMA),
    **dict.fromkeys(["$dynamicRef", "$recursiveRef"], (str,)),
}


class Reader:
    """Reads one schema. `root` is its values, of which each part is worked out when it is first needed.

    A `lenient` reader leaves conditions and negations to the check, and takes `oneOf` for `anyOf`.
    """

    def __init__(self, schema: Any, lenient: bool = False) -> None:
        self._lenient = lenient
        self.nodes: dict[Path, Node] = {}
        self._unmasked: list[Path] = []
        with blame("the schema at #"):
            self.document = Document(schema)
            if self.document.draft == 3:
                raise SchemaError("$schema at #: draft 3 is not supported")
            self.root = self.node(())
            if not is_inhabited(self.root):
                raise SchemaError(f"{self.contradiction(())}: the schema is unsatisfiable")

    def read_unmasked(self) -> None:
        """Work out the subschemas that only the check needs, to refuse a malformed one now."""
        while self._unmasked:
            known = len(self.nodes)
            with blame("the schema at #"):
                shapes_of(self.node(self._unmasked.pop()))
            self._unmasked += islice(reversed(self.nodes), len(self.nodes) - known)

    def node(self, path: Path) -> Node:
        spend(5)
        if path not in self.nodes:
            schema = self.document.at(path)
            if not isinstance(schema, _SCHEMA):
                raise UnenforceableError(
                    f"{pointer(path)} is not a schema: it must be an object or a boolean"
                )
            if isinstance(schema, bool):
                return () if schema else NOTHING
            keywords = self._keywords(schema)
            term = Term(pointer(path), lambda: self._shapes(schema, keywords, path))
            self.nodes[path] = (term,) if keywords else ()
        return self.nodes[path]

    def contradiction(self, path: Path) -> str:
        """The keyword that leaves an unsatisfiable subschema without a value."""
        schema = self.document.at(path)
        keywords = self._keywords(schema) if schema else []
        for count, keyword in enumerate(keywords, 1):
            if any(map(is_possible, self._shapes(schema, keywords[:count], path))):
                continue
            place = f"{keyword} at {pointer(path)}"
            for name in schema["required"] if keyword == "required" else ():
                if name in schema.get("properties", ()):
                    child = (*path, "properties", name)
                    if not is_inhabited(self.node(child)):
                        return f"{place}, because of {self.contradiction(child)}"
            return place
        return f"the schema at {pointer(path)}"

    def _keywords(self, schema: dict[str, Any]) -> list[str]:
        if "$ref" in schema and self.document.draft <= 7:
            return ["$ref"]
        return [keyword for keyword in _CONSTRAINTS if keyword in schema]

    def _shapes(self, schema: dict[str, Any], keywords: list[str], path: Path) -> Shapes:
        shapes = EVERYTHING
        for keyword in keywords:
            with blame(place := f"{keyword} at {pointer(path)}"):
                spend(10)
                if _CONSTRAINTS[keyword] and type(schema[keyword]) not in _CONSTRAINTS[keyword]:
                    raise UnenforceableError(f"{schema[keyword]!r:.60} is not a valid value for it")
                try:
                    shapes = self._apply(shapes, keyword, schema, path, place)
                except SizeError:
                    shapes = as_loose(shapes)
        return shapes

    def _apply(self, shapes: Shapes, keyword: str, schema: dict[str, Any], path: Path, place: str) -> Shapes:
        """Narrow `shapes` by one keyword."""
        value = schema[keyword]

        def child(*steps: str | int) -> Shapes:
            return shapes_of(self.node((*path, *steps))) if steps[0] in schema else EVERYTHING

        match keyword:
            case "type":
                names = read_names([value] if isinstance(value, str) else value)
                if unknown := [name for name in names if name not in _TYPES]:
                    raise UnenforceableError(f"{unknown[0]!r} is not a type")
                return meet(shapes, either(shape for name in names for shape in _TYPES[name]))
            case "enum" | "const":
                return meet(shapes, read_enum(value if keyword == "enum" else [value], place))
            case "$ref":
                return meet(shapes, shapes_of(self.node(self.document.resolve(value, path))))
            case "not" | "if" | "dependencies" | "dependentRequired" | "dependentSchemas" if self._lenient:
                return as_loose(shapes)
            case "allOf":
                for index in range(len(value)):
                    shapes = meet(shapes, child(keyword, index))
                return shapes
            case "oneOf" if not self._lenient:
                return one_of(shapes, [child(keyword, index) for index in range(len(value))])
            case "anyOf" | "oneOf":
                shapes = meet(shapes, either(s for index in range(len(value)) for s in child(keyword, index)))
                return shapes if keyword == "anyOf" else as_loose(shapes)
            case "not":
                return subtract(shapes, child("not"))
            case "if":
                if "then" not in schema and "else" not in schema:
                    return shapes
                otherwise = subtract(meet(shapes, child("else")), child("if"))
                return either(meet(meet(shapes, child("then")), child("if")) + otherwise)
            case "dependencies" | "dependentRequired" | "dependentSchemas":
                for name, needs in value.items():
                    listed = isinstance(needs, list)
                    implied = (Object(required=read_names(needs)),) if listed else child(keyword, name)
                    present = meet((Object(required=(name,)),), implied)
                    shapes = meet(shapes, restricted(Object(properties=((name, NOTHING),))) + present)
                    shapes = either(filter(is_possible, shapes))
                return shapes
            case "$dynamicRef" | "$recursiveRef":
                self.document.resolve(value, path)
                return as_loose(shapes)
        shape = read_scalar(keyword, schema) or self._container(keyword, schema, path)
        return meet(shapes, restricted(shape)) if shape else shapes

    def _container(self, keyword: str, schema: dict[str, Any], path: Path) -> Shape | None:
        value = schema[keyword]

        def node(*steps: str | int) -> Node:
            return self.node((*path, *steps)) if steps[0] in schema else ()

        match keyword:
            case "prefixItems" | "items" if isinstance(value, list):
                prefix = tuple(node(keyword, index) for index in range(len(value)))
                return Array(prefix=prefix, rest=node("additionalItems") if keyword == "items" else ())
            case "items":
                skipped = len(schema.get("prefixItems", ())) if self.document.draft > 7 else 0
                return Array(prefix=((),) * skipped, rest=node("items"))
            case "uniqueItems" if value and schema.get("maxItems", 2) > 1:
                return Array(loose=True)
            case "contains":
                self._unmasked.append((*path, keyword))
                counts = [read_count(schema.get(end, 1)) for end in ("minContains", "maxContains")]
                return Array(least=min(counts[0], 1), loose=True)
            case "unevaluatedItems" | "unevaluatedProperties" if value not in (True, {}):
                self._unmasked.append((*path, keyword))
                return (Array if keyword == "unevaluatedItems" else Object)(loose=True)
            case "required":
                return Object(required=read_names(value), ordered=frozenset(value))
            case "propertyNames":
                return Object(keys=node(keyword))
            case "properties":
                return Object(
                    properties=tuple((name, node(keyword, name)) for name in value), lists_keys=True
                )
            case "patternProperties" | "additionalProperties":
                sources = schema.get("patternProperties", ())
                patterns = {source: read_pattern(source) for source in sources}
                if not all(pattern.exact for pattern in patterns.values()):
                    self._unmasked += (
                        [(*path, keyword, s) for s in sources] if value is sources else [(*path, keyword)]
                    )
                    return Object(extras=(Extras((), ()),), loose=True)
                if keyword == "patternProperties":
                    return Object(
                        extras=(Extras(tuple((patterns[s].dfa, node(keyword, s)) for s in value), ()),)
                    )
                extras = Extras(tuple((pattern.dfa, ()) for pattern in patterns.values()), node(keyword))
                declared = tuple((name, ()) for name in schema.get("properties", ()))
                return Object(properties=declared, extras=(extras,))
        return None
