"""Random schemas over a small world of values, so that their keywords interact."""

import json

from hypothesis import strategies as st

_SCALARS = [None, True, False, -1, 0, 1, 2, 3, 1.5, "", "a", "b", "ab", "aab", "é"]
_FEW = [None, 1, 2, "a", [], [1], {}, {"a": 1}]
VALUES = [
    *_SCALARS,
    [],
    {},
    *(shape for x in _FEW for shape in ([x], {"a": x}, {"b": x}, {"c": x})),
    *(shape for x in _FEW[:4] for y in _FEW[:4] for shape in ([x, y], {"a": x, "b": y}, {"a": x, "c": y})),
]


def compact(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def record(**properties):
    """An object with exactly these keys."""
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def _keywords(options):
    """Schemas with one to three of these keywords."""
    names = st.lists(st.sampled_from(list(options)), min_size=1, max_size=3, unique=True)
    return names.flatmap(lambda chosen: st.fixed_dictionaries({name: options[name] for name in chosen}))


def schemas():
    counts, names = st.integers(0, 2), st.sampled_from("ab")
    types = st.sampled_from(["null", "boolean", "integer", "number", "string", "array", "object"])
    plain = {
        "type": types | st.lists(types, min_size=1, max_size=3, unique=True),
        "enum": st.lists(st.sampled_from(_SCALARS + _FEW), min_size=1, max_size=4),
        "pattern": st.sampled_from(["^a", "b", "^[ab]{2}$"]),
        "multipleOf": st.sampled_from([0.5, 2]),
        "required": st.lists(names, unique=True),
        "dependentRequired": st.dictionaries(names, st.lists(names, unique=True)),
        **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], counts),
        **{end + size: counts for end in ("min", "max") for size in ("Length", "Items", "Properties")},
    }

    def nested(inner):
        single = ["items", "additionalProperties", "propertyNames", "not"]
        options = {
            **dict.fromkeys(single, inner),
            **dict.fromkeys(
                ["anyOf", "allOf", "oneOf", "prefixItems"], st.lists(inner, min_size=1, max_size=3)
            ),
            **dict.fromkeys(
                ["properties", "patternProperties", "dependentSchemas"], st.dictionaries(names, inner)
            ),
        }
        conditional = st.fixed_dictionaries({"if": inner, "then": inner}, optional={"else": inner})
        return st.builds(lambda a, b: a | b, _keywords(plain) | st.just({}), _keywords(options) | conditional)

    return st.recursive(_keywords(plain) | st.booleans(), nested, max_leaves=8)
