"""The conformance suite's op cases and its encoding of tensors (section 11.2)."""

import json

import numpy as np

from tests.support.data import SHARED, shared


def decode(value):
    """Every `{"shape", "f32"}` within a JSON value as a float32 array, and every list of ids as an array."""
    if isinstance(value, dict):
        if value.keys() == {"shape", "f32"}:
            return (
                np.frombuffer(bytes.fromhex(value["f32"]), ">f4").astype(np.float32).reshape(value["shape"])
            )
        return {key: decode(member) for key, member in value.items()}
    if value and all(isinstance(entry, int) for entry in value):
        return np.array(value)
    return [decode(entry) for entry in value]


def encode(value):
    """The inverse of `decode`."""
    if isinstance(value, dict):
        return {key: encode(member) for key, member in value.items()}
    if isinstance(value, list):
        return [encode(entry) for entry in value]
    if value.dtype.kind in "iu":
        return value.tolist()
    return {"shape": list(value.shape), "f32": value.astype(">f4").tobytes().hex()}


def _cases(path):
    return {f"{path.stem}/{case['name']}": case for case in json.loads(path.read_text())["cases"]}


def case_names():
    """Such as "rope/first_head". Never skips, so that it can parametrise a test: without data it is empty."""
    return [name for path in sorted(SHARED.glob("ir/ops/*.json")) for name in _cases(path)]


def case(name):
    """An op case as its file has it, with the tensors still encoded."""
    return _cases(shared(f"ir/ops/{name.partition('/')[0]}.json"))[name]


def assert_matches(got, expected, tol=1e-5, exact=False):
    """Compare tensors, or dicts and lists of them, as sections 4.2 and 4.3 do."""
    if isinstance(expected, dict):
        assert got.keys() == expected.keys()
        for key in expected:
            assert_matches(got[key], expected[key], tol, exact)
    elif isinstance(expected, list):
        for ours, theirs in zip(got, expected, strict=True):
            assert_matches(ours, theirs, tol, exact)
    else:
        assert got.shape == expected.shape
        bound = 0 if exact else tol * np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(got, expected, rtol=0, atol=bound)
        if exact:
            zero = expected == 0
            np.testing.assert_array_equal(np.signbit(got[zero]), np.signbit(expected[zero]))
