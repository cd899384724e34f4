import jaxir
from tests.support.forks import assert_refused_in_a_fork, in_a_fork

HELLO = [{"role": "user", "content": "hello"}]


def test_a_forked_child_is_refused_and_the_parent_goes_on(tiny, tiny_file, tmp_path):
    before, session, batcher = tiny.chat(HELLO, max_tokens=2), tiny.session(), tiny.batcher()
    stream = tiny.stream("a", max_tokens=2)
    assert_refused_in_a_fork(
        lambda: tiny.generate("a"),
        lambda: tiny.chat(HELLO),
        lambda: tiny.score([("a", "b")]),
        lambda: tiny.logits([1]),
        lambda: tiny.encode_image(b""),
        lambda: next(stream),
        lambda: session.forward([1]),
        lambda: session.save(tmp_path / "session"),
        lambda: session.load(tmp_path / "session"),
        lambda: batcher.admit("a") and batcher.flush(),
        lambda: jaxir.load(tiny_file),
        lambda: jaxir.load_embedder(tiny_file),
        tiny.warm,
    )
    assert tiny.chat(HELLO, max_tokens=2).tokens == before.tokens


def test_a_tokenizer_works_in_a_forked_child(tiny):
    def check():
        assert tiny.tokenizer.encode("hi") == list(b"hi")

    in_a_fork(check)
