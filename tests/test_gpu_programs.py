"""What decoding would do on an H100, read from programs that are compiled without one."""

import importlib.metadata
import json
import subprocess
import sys

import pytest

from scripts.bench import hlo_costs
from tests.support.data import ROOT, shared

MODELS = ["llama-8b:Q4_K_M", "llama-8b:Q8_0", "qwen3-30b-a3b:Q4_K_M", "qwen3.5-9b:Q4_K_M"]

PROGRAM = """
%decode (p: u8[4,64,32], i: s32[]) -> bf16[64,32] {
  %p = u8[4,64,32]{2,1,0} parameter(0)
  %i = s32[] parameter(1)
  %slice = u8[1,64,32]{2,1,0} dynamic-slice(%p, %i, %i, %i)
  ROOT %wide = bf16[64,32]{1,0} convert(%slice)
}

%positive (x: f32[64]) -> pred[] {
  %x = f32[64]{0} parameter(0)
  ROOT %any = pred[] reduce(%x)
}

%halve (y: f32[64]) -> f32[64] {
  %y = f32[64]{0} parameter(0)
  ROOT %half = f32[64]{0} custom-call(%y), output_to_operand_aliasing={{}: (0, {})}
}

%layer (carry: (s32[], u8[4,64,32])) -> (s32[], u8[4,64,32]) {
  %carry = (s32[], u8[4,64,32]{2,1,0}) parameter(0)
  %count = s32[] get-tuple-element(%carry), index=0
  %stack = u8[4,64,32]{2,1,0} get-tuple-element(%carry), index=1
  %start = ((u8[4,64,32]{2,1,0}, s32[]), bf16[64,32]{1,0}, u32[]) fusion-start(%stack, %count), calls=%decode
  %matrix = bf16[64,32]{1,0} fusion-done(%start)
  %product = f32[64]{0} custom-call(%matrix), custom_call_target="gemm"
  %inner = f32[64]{0} while(%product), condition=%positive, body=%halve
  %next = s32[] add(%count, %count)
  ROOT %both = (s32[], u8[4,64,32]{2,1,0}) tuple(%next, /*index=1*/%stack)
}

ENTRY %main (w: u8[4,64,32]) -> (s32[], u8[4,64,32]) {
  %w = u8[4,64,32]{2,1,0} parameter(0), metadata={op_name="weights"}
  %zero = s32[] constant(0)
  %first = (s32[], u8[4,64,32]{2,1,0}) tuple(%zero, %w)
  ROOT %all = (s32[], u8[4,64,32]{2,1,0}) while(%first), body=%layer, config={"known_trip_count":{"n":"4"}}
}
"""


def test_the_counter_follows_loops_weights_and_updates_in_place():
    events = hlo_costs.read_events(PROGRAM, "weights".__eq__)
    assert (hlo_costs.launches(events), hlo_costs.waits(events)) == (4 * 5, 4)
    assert hlo_costs.weight_bytes(events) == 4 * 64 * 32 * 2
    written = [str(each) for event, _ in hlo_costs.walk(events) for each in event.written]
    assert written == ["bf16[64,32]", "f32[64]", "pred[]", "s32[]"]


def compiled(*arguments):
    """In a process of its own, so that the plug-in is loaded as it is for a user."""
    if not any(
        each.name.startswith("xla_cuda") for each in importlib.metadata.entry_points(group="jax_plugins")
    ):
        pytest.skip("needs JAX's CUDA plug-in: install jaxir[cuda]")
    script = ROOT / "scripts/bench/gpu_programs.py"
    command = [sys.executable, script, shared("gpu/h100.txtpb"), "--show", "json"]
    printed = subprocess.run([*command, *arguments], stdout=subprocess.PIPE, check=True).stdout
    return [json.loads(line) for line in printed.splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize("model", [*MODELS, "llama-8b:Q2_K", "llama-8b:MXFP4"])
def test_plain_xla_widens_no_matrix_for_one_sequence(model):
    (step,) = compiled("--backend", "xla", "--model", model, "--program", "step", "--batch", "1")
    assert step["widened_bytes"] < 2**25, step  # a few scales; in bf16, one 4096 by 4096 matrix is as much


@pytest.mark.slow
def test_the_counter_sees_plain_xla_widen_every_matrix_and_wait_in_every_layer():
    (step,) = compiled("--backend", "xla", "--model", "llama-8b:Q4_K", "--program", "step", "--batch", "32")
    assert step["widened_bytes"] == pytest.approx(2 * (8_030_261_248 - 128256 * 4096), rel=0.01)
    assert step["waits"] == 32
    assert step["layer_launches"] > 30


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_a_step_on_the_kernels_writes_no_weights_and_never_waits_for_the_host(model):
    steps = compiled("--model", model, "--program", "step")
    assert [step["batch"] for step in steps] == [1, 8, 128]
    for step in steps:
        assert (step["widened_bytes"], step["copied_bytes"], step["waits"]) == (0, 0, 0), step
        assert step["layer_launches"] <= 12 or not model.startswith("llama"), step


@pytest.mark.slow
@pytest.mark.parametrize("program", ["loop", "grammar"])
@pytest.mark.parametrize("model", MODELS)
def test_the_engines_loop_on_the_kernels_waits_once_a_token(model, program):
    (loop,) = compiled("--model", model, "--program", program)
    assert loop["waits"] <= 1, loop
    assert loop["widened_bytes"] == 0, loop


@pytest.mark.slow
def test_llama_70b_fits_eight_h100s_and_moves_only_activations():
    mesh = "--model", "llama-70b:Q4_K_M", "--tensor", "8", "--ctx", "8192"
    steps = compiled(*mesh, "--program", "step", "--batch", "1", "64")
    assert len(steps) == 2
    for step in steps:
        assert step["device_weight_bytes"] == pytest.approx(42.5e9 / 8, rel=0.03), step  # the file's size
        assert step["device_bytes"] < 0.75 * 80e9, step  # what JAX takes by default
        assert step["collectives"] == 1 + 2 * 80, step  # a sum for the embedding, and two for each layer
        assert step["moved_bytes"] == step["collectives"] * step["batch"] * 8192 * 4, step
        assert (step["widened_bytes"], step["copied_bytes"], step["waits"]) == (0, 0, 0), step
