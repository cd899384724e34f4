import hashlib
import json

import pytest

from jaxir.errors import JaxirError
from jaxir.ir import canonical, digest, parse_document
from tests.ir.documents import WIDE, edit
from tests.support.data import shared


def test_the_published_digests():
    published = json.loads(shared("ir/digests.json").read_text())
    assert len(published) == 5
    assert {name: digest(shared(f"ir/documents/{name}").read_bytes()) for name in published} == published


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"b": [2, {"_c": 1}], "a": true, "_": null}', '{"a":true,"b":[2,{}]}'),
        ("[2.50e-5, 3E2, 4e21, -0, 7.0]", "[0.000025,300,4e+21,0,7]"),
        (f"[{2**53}, {-(2**53)}, {2**53 + 1}.0]", f"[{2**53},{-(2**53)},{2**53}]"),
        ('{"\\uffee": 1, "\\ud834\\udd1e": "\\u00fc\\u0001"}', '{"\U0001d11e":"ü\\u0001","\uffee":1}'),
    ],
)
def test_the_canonical_form(text, expected):
    assert canonical(text) == expected.encode()
    assert digest(text) == hashlib.sha256(expected.encode()).hexdigest()


def test_the_canonical_form_can_keep_prose():
    assert canonical({"a": 1, "_b": 2}, prose=True) == b'{"_b":2,"a":1}'


@pytest.mark.parametrize(
    "value", ["-0e0", str(2**53 + 1), "2e308", "Infinity", '"\\udead"', '{"\\udead": 0}', '{"a": 1, "a": 1}']
)
def test_no_digest_even_where_the_fault_is_in_prose(value):
    with pytest.raises(JaxirError):
        digest(f'{{"_note": {value}}}')


def test_a_document_without_a_digest_is_still_valid():
    parsed = parse_document(edit(WIDE, {"affine.shift": -0.0}))
    with pytest.raises(JaxirError, match="negative zero"):
        digest(parsed.text)
