"""Compiles decoding for a GPU that need not be there, and counts what each program would do on it.

python scripts/bench/gpu_programs.py h100.txtpb [--backend xla] [--model llama-8b:Q8_0] \\
    [--program step] [--batch 1]

It needs jax[cuda13], and XLA's description of the device. The counts say nothing of speed.
"""

import argparse
import itertools
import json
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from hlo_costs import Event, exchanges, launches, read_events, waits, walk, weight_bytes
from jax.experimental.topologies import get_topology_desc
from jax.sharding import Mesh

import jaxir
from jaxir.engine import operands
from jaxir.engine.batch import ACCELERATOR_CAPACITY, Decode
from jaxir.engine.device import programs
from jaxir.engine.device.sampling import Sampling
from jaxir.engine.device.slots import Slots
from jaxir.engine.options import Options
from jaxir.engine.output import Output
from jaxir.engine.request import GenerateRequest
from jaxir.evaluate import synthetic
from jaxir.ops.backend import XLA
from jaxir.ops.cuda.backend import on_mesh
from jaxir.ops.mesh import DATA, TENSOR, placement
from jaxir.ops.packed import stack_axes
from jaxir.schema import Vocabulary
from jaxir.trace.model import Model
from jaxir.trace.sharding import state_placements

SHAPES = synthetic.SHAPES | {"llama-70b": synthetic.LLAMA_70B}
MODELS = ["llama-8b:Q4_K_M", "llama-8b:Q8_0", "qwen3-30b-a3b:Q4_K_M", "qwen3.5-9b:Q4_K_M"]
BATCHES = {"step": [1, 8, 128], "loop": [8], "grammar": [8]}
"""`step` is `forward` on one token of each sequence. The others are the engine's loop, which also samples."""
HEADINGS = (
    *("Model", "Program", "Sequences", "Launches a layer", "Launches a token", "Host waits a token"),
    *("Weights widened, MiB", "Weights copied, MiB", "Temporaries, MiB", "The largest, MiB", "Its shape"),
)
MESH_HEADINGS = (
    *("Weights on a device, MiB", "All on a device, MiB", "Collectives a token", "Moved, MiB"),
    *("The largest moved, MiB", "Its shape"),
)
_SLOTS = ACCELERATOR_CAPACITY.sequences


class Case(NamedTuple):
    model: str
    program: str
    batch: int


def compile_case(case: Case, options: argparse.Namespace) -> tuple[Model, jax.stages.Compiled]:
    sizes = options.data, options.tensor
    devices = get_topology_desc(
        "gpu", "cuda", target_config=options.device.read_text(), topology=f"1x1x{math.prod(sizes)}"
    ).devices
    mesh = Mesh(np.reshape(devices, sizes), (DATA, TENSOR))
    shared = mesh if len(devices) > 1 else None
    backend = on_mesh(shared) if options.backend == "cuda" else replace(XLA, activations="bf16", mesh=shared)
    name, _, type = case.model.partition(":")
    model = synthetic.abstract_model(SHAPES[name], type or "Q4_K_M", backend)
    state = jax.eval_shape(lambda model: jaxir.init_state(model, case.batch, options.ctx), model)

    def on(arrays: Any, *axes: str | None) -> Any:
        return jax.tree.map(lambda array: _abstract(array, placement(mesh, *axes)), arrays)

    matrices = {name: on(stack, *stack_axes(stack.split)) for name, stack in model.matrices.items()}
    model = replace(on(model), matrices=matrices)
    if case.program == "step":
        tokens = on(np.zeros((case.batch, 1), np.int32))
        state = jax.tree.map(_abstract, state, state_placements(state, mesh))
        lowered = jax.jit(jaxir.forward, donate_argnums=1).lower(model, state, tokens)
    else:
        pages = {name: pool.keys.shape[1] for name, pool in state.pools.items()}
        slots = jax.eval_shape(lambda model: Slots.empty(model, _SLOTS, options.ctx, pages), model)
        slots = jax.tree.map(_abstract, slots, slots.placements(mesh))
        decoding = _decoding(model, case.batch, case.program == "grammar")
        lowered = jax.jit(_loop, donate_argnums=1).lower(model, slots, on(decoding))
    return model, lowered.compile()


def _abstract(array: Any, sharding: jax.sharding.Sharding) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)


def _loop(model: Model, slots: Slots, decoding: programs.Decoding) -> Any:
    return programs.burst([model], [slots], decoding, None, None)


def _decoding(model: Model, batch: int, grammar: bool) -> programs.Decoding:
    options, tables = Options.parse({}, model), None
    request = GenerateRequest([0], options, Output(options, (), None), ctx=2, streaming=False)
    decodes = [Decode(request, slot, 0, 1, passes=1, blind=False, bias=options.bias) for slot in range(batch)]
    if grammar:
        texts = [np.base_repr(token, 36).encode() for token in range(model.plan.vocab)]
        tables = Vocabulary(texts, [], [0], len(texts)).stack([None] * batch)
    biases = jax.ShapeDtypeStruct((_SLOTS + 1, model.plan.vocab), np.float32)
    sampling = Sampling(operands.sampler(decodes, batch, biases), operands.padded([], batch), tables)
    return operands.decoding(decodes, batch, sampling, embeds=False)


def events_of(case: Case, model: Model, text: str) -> list[Event]:
    """Those of one token."""
    tables = model.plan.tables
    shapes = {
        part.fields["low"].sharding.shard_shape((1, *stack.shape))[-2:]
        for stack in model.matrices.values()
        for part in stack.parts
        if "low" in part.fields
    }
    events = read_events(
        text, lambda name: ".matrices" in name and not any(t in name for t in tables), shapes
    )
    return events if case.program == "step" else [max(events, key=lambda event: launches([event]))]


def layer_loop(model: Model, events: list[Event]) -> tuple[list[Event], int]:
    """The body of the loop over the layers, and how many layers it holds."""
    count = max(loop.count for loop in model.plan.trunk)
    body = max((event.inner or [] for event, _ in walk(events) if event.trips == count), key=launches)
    return body, model.plan.document.json["block"]["repeat"] // count


def figures(model: Model, compiled: jax.stages.Compiled, events: list[Event]) -> dict[str, Any]:
    body, layers = layer_loop(model, events)
    largest = max((each for event, _ in walk(events) for each in event.written), key=lambda each: each.nbytes)
    return {
        "layer_launches": launches(body) / layers,
        "launches": launches(events),
        "waits": waits(events),
        "widened_bytes": (widened := weight_bytes(events, ("bf16", "f32"))),
        "copied_bytes": weight_bytes(events) - widened,
        "temporary_bytes": compiled.memory_analysis().temp_size_in_bytes,
        "largest_bytes": largest.nbytes,
        "largest": str(largest),
    }


def mesh_figures(model: Model, compiled: jax.stages.Compiled, events: list[Event]) -> dict[str, Any]:
    """For one device. What a collective moves is taken to be its result."""
    memory, moves = compiled.memory_analysis(), exchanges(events)
    moved = [(each, times) for results, times in moves for each in results]
    largest = max((each for each, _ in moved), key=lambda each: each.nbytes)
    fresh = memory.output_size_in_bytes - memory.alias_size_in_bytes + memory.temp_size_in_bytes
    return {
        "device_weight_bytes": sum(
            math.prod(each.sharding.shard_shape(each.shape)) * each.dtype.itemsize
            for each in jax.tree.leaves(model)
        ),
        "device_bytes": memory.argument_size_in_bytes + fresh,
        "collectives": sum(times for _, times in moves),
        "moved_bytes": sum(times * each.nbytes for each, times in moved),
        "largest_moved_bytes": largest.nbytes,
        "largest_moved": str(largest),
    }


def listing(events: list[Event], indent: str = "") -> Iterator[str]:
    for event in events:
        each = event.instruction
        kernel = each.find(r'\bname = \\?"(.*?)\\?"') or each.find(r'custom_call_target="(.*?)"')
        notes = (
            [f"x{event.trips}"] * bool(event.trips)
            + ["WAITS"] * event.waits
            + ["WEIGHTS"] * bool(event.weights)
        )
        source = re.sub(r"(jit\(\w+\)|while|body|closed_call)/", "", each.source)
        yield indent + " ".join(
            filter(None, [each.name, kernel, *map(str, event.written), *notes, f" {source}"])
        )
        yield from listing(event.inner or [], indent + "    ")


def _row(case: Case, found: dict[str, Any]) -> str:
    cells = [
        f"{value / 2**20:,.1f}" if key.endswith("bytes") and value else str(value)
        for key, value in found.items()
    ]
    return f"| {' | '.join([*map(str, case), *cells])} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("device", type=Path, help="XLA's GpuTargetConfigProto, as text")
    parser.add_argument("--backend", choices=["cuda", "xla"], default="cuda")
    parser.add_argument("--model", nargs="+", default=MODELS, help=f"SHAPE:TYPE, of {', '.join(SHAPES)}")
    parser.add_argument("--program", nargs="+", choices=BATCHES, default=list(BATCHES))
    parser.add_argument(
        "--batch", nargs="+", type=int, help="sequences; 1, 8 and 128 for a step, 8 for a loop"
    )
    parser.add_argument("--ctx", type=int, default=2048, help="tokens of cache for each sequence")
    parser.add_argument("--data", type=int, default=1, help="devices on this axis of a mesh")
    parser.add_argument("--tensor", type=int, default=1, help="devices on this axis of a mesh")
    parser.add_argument(
        "--show",
        choices=["table", "json", "layer", "token", "hlo"],
        default="table",
        help="the figures, the launches of a layer or of a token, or the compiled program",
    )
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # reading a program back needs its device
    jax.devices()  # which loads the CUDA plug-in

    if options.show == "table":
        headings = HEADINGS + MESH_HEADINGS * (options.data * options.tensor > 1)
        print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for name, program in itertools.product(options.model, options.program):
        for case in (Case(name, program, batch) for batch in options.batch or BATCHES[program]):
            model, compiled = compile_case(case, options)
            if options.show == "hlo":
                print(compiled.as_text())
                continue
            events = events_of(case, model, compiled.as_text())
            found = figures(model, compiled, events)
            if model.backend.mesh:
                found |= mesh_figures(model, compiled, events)
            if options.show in ("layer", "token"):
                print(*listing(layer_loop(model, events)[0] if options.show == "layer" else events), sep="\n")
            print(
                json.dumps(case._asdict() | found) if options.show == "json" else _row(case, found),
                flush=True,
            )


if __name__ == "__main__":
    main()
