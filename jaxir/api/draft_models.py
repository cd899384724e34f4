"""Pairs a target with its draft model, which may be its own MTP layer."""

from dataclasses import replace

from jaxir.api.blueprint import Blueprint
from jaxir.api.prompts import naming
from jaxir.convert.checkpoint import Checkpoint
from jaxir.convert.mtp_layers import find_mtp, open_mtp
from jaxir.convert.sources import ModelSource, open_checkpoint, open_model
from jaxir.engine.memory import Footprint
from jaxir.engine.speculation.drafters import MTP, check_vocabulary
from jaxir.text.lexicon import Lexicon
from jaxir.trace import hidden_states


def with_draft_model(
    target: Blueprint, source: ModelSource | Checkpoint, draft: ModelSource
) -> list[Blueprint]:
    """The target, which came from `source`, and then the draft model."""
    if draft == MTP:
        small = _mtp_layer(target, find_mtp(target.checkpoint, source))
    else:
        with naming("the draft model"):
            if (checkpoint := open_checkpoint(draft)).is_mtp_file:
                small = _mtp_layer(target, checkpoint)
            else:
                small = Blueprint(*open_model(checkpoint), target.backend, target.kv_format)
        check_vocabulary(*(Lexicon(each.checkpoint.metadata, each.plan.vocab) for each in (target, small)))
    if small.plan.reads_hidden:
        target = replace(target, plan=hidden_states.with_hidden_pool(target.plan, small.plan))
    return [target, small]


def footprints(models: list[Blueprint]) -> list[Footprint]:
    """What is cached for a draft model comes on top of `cache_bytes`, so as not to shorten the context."""
    target, *drafts = (each.footprint() for each in models)
    if not target.plan.pools.keys() - {hidden_states.POOL}:
        return [target, *drafts]
    own = {pool: 0 if pool == hidden_states.POOL else size for pool, size in target.whole_page.items()}
    return [
        target._replace(whole_page=own),
        *(each._replace(whole_page=dict.fromkeys(each.page, 0)) for each in drafts),
    ]


def _mtp_layer(target: Blueprint, holder: Checkpoint) -> Blueprint:
    with naming("the MTP layer, read as blk.0"):
        checkpoint, plan = open_mtp(holder, target.checkpoint)
    shared = (
        name
        for name, spec in plan.stacks.items()
        if spec.matrix and not name.startswith("blk.") and spec == target.plan.stacks.get(name)
    )
    return Blueprint(checkpoint, plan, target.backend, target.kv_format, shared=frozenset(shared))
