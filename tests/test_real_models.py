"""Published weights against transformers and, in the slow tests, against llama.cpp."""

import functools
import json

import numpy as np
import pytest
from scipy.special import log_softmax

import jaxir
from jaxir.convert import to_gguf
from jaxir.evaluate.perplexity import perplexity
from tests.support import models
from tests.support.data import hub_folder, reference, shared
from tests.support.transformers_models import (
    llama_cpp,
    llama_cpp_checkout,
    llama_cpp_convert,
    llama_cpp_perplexity,
)

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = [SMOL, "openai-community/gpt2", "EleutherAI/pythia-70m", "ibm-granite/granite-4.0-350m"]
PROMPT = "The lighthouse keeper climbed the 214 steps each night, and each night he wrote in his log:"


@functools.cache
def expected(name):
    """The prompt's ids, 64 greedy tokens, and the logits of both, from transformers in f32."""
    torch, transformers = reference("torch"), reference("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(hub_folder(name), dtype=torch.float32)
    ids = (
        reference("tokenizers")
        .Tokenizer.from_file(str(hub_folder(name) / "tokenizer.json"))
        .encode(PROMPT)
        .ids
    )
    model.generation_config.eos_token_id = None
    with torch.no_grad():
        whole = model.generate(torch.tensor([ids]), max_new_tokens=64, do_sample=False)
        return ids, whole[0, len(ids) :].tolist(), model(whole).logits[0].numpy()


def assert_agrees(llm, name):
    ids, greedy, logits = expected(name)
    assert llm.tokenizer.encode(PROMPT) == ids
    error = np.abs(llm.logits(ids + greedy) - logits).max() / np.abs(logits).max()
    print(f"{name}: logits within {error:.1e} of the largest")
    assert error < 1e-3
    assert len(greedy) == 64
    assert llm.generate(PROMPT, max_tokens=64, ignore_eos=True).tokens == greedy


@pytest.mark.parametrize("name", models.quick_and_slow(NAMES, 1))
def test_safetensors_agree_with_transformers(name):
    assert_agrees(jaxir.load(hub_folder(name), precision="exact", ctx=128), name)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES[:3])
def test_plain_xla_agrees_with_transformers(name):
    assert_agrees(jaxir.load(hub_folder(name), backend="xla", precision="exact", ctx=128), name)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_llama_cpps_conversion_agrees_with_transformers(tmp_path, name):
    path = llama_cpp_convert(hub_folder(name), tmp_path / "model.gguf")
    assert_agrees(jaxir.load(path, precision="exact", ctx=128), name)


@pytest.mark.slow
def test_a_hub_name_is_converted_once_and_answers_alike_in_a_batch():
    reference("transformers")
    llm = jaxir.load(f"{SMOL}:Q8_0", ctx=256)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    assert "Paris" in llm.chat(question, max_tokens=20).text
    (converted,) = jaxir.host.cache_folder().glob("models/*135M*.gguf")
    written = converted.stat().st_mtime_ns
    assert jaxir.load_tokenizer(f"{SMOL}:q8_0").encode(PROMPT) == llm.tokenizer.encode(PROMPT)
    assert converted.stat().st_mtime_ns == written

    prompts = [PROMPT[: 11 * n] for n in range(1, 9)]
    for settings in ({}, {"temperature": 0.9, "top_p": 0.95, "seed": 7}):
        settings |= {"max_tokens": 16, "logprobs": 2}
        assert llm.generate_batch(prompts, **settings) == [llm.generate(each, **settings) for each in prompts]


def test_a_real_model_fills_in_a_schema_and_calls_a_tool():
    llm = jaxir.load(hub_folder(SMOL), ctx=512)
    schema = {
        "properties": {"city": {"type": "string", "maxLength": 20}},
        "required": ["city"],
        "type": "object",
    }
    question = [{"role": "user", "content": "What is the weather in Paris?"}]
    reply = llm.chat(question, tools=[{"name": "weather", "parameters": schema}], tool_choice="required")
    assert json.loads(reply.tool_calls[0]["function"]["arguments"]) == {"city": "Paris"}
    assert llm.generate("The capital of France is", schema=[" Rome", " Paris"]).text == " Paris"


@pytest.fixture(scope="module")
def articles(tmp_path_factory):
    """About 8,000 tokens of news."""
    rows = map(json.loads, shared("prompts/spec_bench.jsonl").read_text().splitlines())
    text = "\n\n".join(row["turns"][0] for row in rows if row["category"] == "summarization")
    path = tmp_path_factory.mktemp("text") / "articles.txt"
    path.write_text(text[:36_000])
    return path


def assert_same_perplexity(model, text):
    theirs = llama_cpp_perplexity("-m", model, "-f", text, "-c", 512)
    ours = perplexity(jaxir.load(model), text.read_text(), 512, "llama.cpp")
    print(f"{model.name}: {ours.value:.4f} here, {theirs:.4f} in llama.cpp, over {ours.tokens} tokens")
    assert ours.value == pytest.approx(theirs, rel=0.01)


@pytest.fixture(scope="module")
def unquantised(tmp_path_factory):
    folder = hub_folder("HuggingFaceTB/SmolLM2-360M-Instruct")
    return llama_cpp_convert(folder, tmp_path_factory.mktemp("360M") / "bf16.gguf", "bf16")


@pytest.mark.slow
@pytest.mark.parametrize("type", ["Q8_0", "Q4_0", "Q4_K_M"])
def test_perplexity_is_llama_cpps_and_speed_costs_no_more_accuracy(articles, unquantised, tmp_path, type):
    llama_cpp("llama-quantize", unquantised, model := tmp_path / f"{type}.gguf", type)
    assert_same_perplexity(model, articles)
    ours, theirs = divergences_from_exact(model, articles, tmp_path / "logits")
    print(f"{model.name}: KL from the exact path is {ours:.2e} here, {theirs:.2e} in llama.cpp")
    assert ours < 1.2 * theirs


def divergences_from_exact(model, text, saved, windows=2):
    """llama-perplexity saves each window's ids and, for its second half, log-probabilities in 16 bits."""
    llama_cpp(
        "llama-perplexity",
        "-m",
        model,
        "-f",
        text,
        "-c",
        512,
        "--chunks",
        windows,
        "--kl-divergence-base",
        saved,
    )
    data = saved.read_bytes()
    ids = np.frombuffer(data, np.int32, 512 * windows, offset=20).reshape(windows, 512)
    rows = np.frombuffer(data, np.uint16, offset=20 + ids.nbytes).reshape(255 * windows, -1)
    scale, least = rows[:, :4].copy().view(np.float32).T
    exact, fast = (
        log_softmax(np.concatenate([llm.logits(each)[256:511] for each in ids]), axis=1)
        for llm in (
            jaxir.load(model, precision=precision, ctx=512, cache_bytes=2**26)
            for precision in ("exact", "fast")
        )
    )

    def divergence(q):
        """With all terms positive, so that the tail, which that file cuts off, can be left out."""
        return np.where(exact > -12, np.exp(exact) * (exact - q - 1) + np.exp(q), 0).sum(1).mean()

    return divergence(fast), divergence(rows[:, 4:] * scale[:, None] + least[:, None])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:there is no GPU")
def test_the_cuda_kernels_answer_as_near_to_the_exact_path_as_the_cpus(tmp_path):
    llama_cpp_checkout()
    model = tmp_path / "Q4_K_M.gguf"
    llama_cpp(
        "llama-quantize", to_gguf(hub_folder(SMOL), tmp_path / "bf16.gguf", type="bf16"), model, "Q4_K_M"
    )
    settings = {"precision": "exact"}, {"backend": "cpu"}, {"backend": "cuda"}
    llms = [jaxir.load(model, ctx=128, **each) for each in settings]
    reply = llms[-1].chat([{"role": "user", "content": "What is the capital of France?"}], max_tokens=12)
    assert "Paris" in reply.text

    ids = llms[0].tokenizer.encode(PROMPT)
    ids += llms[0].generate(ids, max_tokens=64, ignore_eos=True).tokens
    exact, *others = (log_softmax(np.float64(llm.logits(ids)), axis=1) for llm in llms)
    cpu, cuda = ((np.exp(exact) * (exact - each)).sum(1).mean() for each in others)
    print(f"{reply.text!r}; KL from the exact path is {cuda:.2e} on CUDA, {cpu:.2e} on the CPU's kernels")
    assert cuda < 1.2 * cpu


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "type"),
    [
        *((SMOL, type) for type in ("f32", "f16", "bf16", "q8_0", "q4_0")),
        (NAMES[1], "q8_0"),
        (NAMES[2], "f32"),
    ],
)
def test_llama_cpp_runs_what_convert_writes(articles, tmp_path, name, type):
    llama_cpp_checkout()
    (tmp_path / "short.txt").write_text(articles.read_text()[:10_000])
    path = to_gguf(hub_folder(name), tmp_path / f"{type}.gguf", type=type, embed_ir=True)
    assert_same_perplexity(path, tmp_path / "short.txt")
