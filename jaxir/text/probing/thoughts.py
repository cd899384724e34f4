"""Finds the markers around a reply's reasoning and its answer."""

import re
from dataclasses import dataclass, replace

from jaxir.text.probing.markers import MARKER, between, common_start, starts
from jaxir.text.probing.prober import ANSWER, THOUGHT, Prober
from jaxir.text.reasoning import HARMONY_CHANNELS, NAMED_IN_TEMPLATES, Reasoning

_THINKING = re.compile("think|thought|reason", re.IGNORECASE)
_ANSWERED = {"role": "assistant", "content": ANSWER}


@dataclass(frozen=True)
class Turn:
    """A reply, as a template writes it."""

    header: str
    """From the end of the question to where the model starts."""
    reasoning: Reasoning
    ending: str
    """What follows an answer."""


def find_turn(prober: Prober) -> Turn:
    prompt = prober.after_question()
    past = prober.after_question(_ANSWERED, {"role": "user", "content": "And?"})
    last = prober.after_question(_ANSWERED)
    before, shown, _ = (past if ANSWER in past else last).partition(ANSWER)
    before, ending = before if shown else prompt, last.partition(ANSWER)[2]
    header = common_start(prompt, before)
    if prompt.endswith(before[len(header) :]):  # it may put instructions before the header
        header = before
    if "<|channel|>" in prober.source and "<|message|>" in prober.source:
        return Turn(header, HARMONY_CHANNELS, ending)

    found = _written(prober.thinking(prober.carrier), header, prompt, before) if prober.carrier else None
    header, reasoning = found or (header, _named(prober.source, prompt, before))
    if reasoning.opener:
        header = header.partition(reasoning.opener)[0]
    answer_opener = after_thought(before[len(header) :], reasoning).lstrip()
    if answer_opener and answer_opener.strip() != reasoning.opener:
        closers = [*starts(ending), *starts(reasoning.closer), reasoning.closer]
        reasoning = replace(
            reasoning,
            answer_openers=(answer_opener,),
            answer_closers=tuple(filter(None, dict.fromkeys(closers))),
        )
    elif (known := NAMED_IN_TEMPLATES.get(reasoning.closer)) and known.answer_closers:
        reasoning = replace(reasoning, answer_closers=known.answer_closers)
    return Turn(header, reasoning, ending)


def after_thought(text: str, reasoning: Reasoning) -> str:
    """The start of a reply, without the empty thought that a template may put there."""
    return text.partition(reasoning.closer)[2] if reasoning.closer and reasoning.closer in text else text


def _written(thinking: str, header: str, prompt: str, before: str) -> tuple[str, Reasoning] | None:
    """The header and the markers, from a reply in which the template wrote a thought."""
    start, _, rest = thinking.partition(THOUGHT)
    header = common_start(header, start)
    opener = start[len(header) :].strip()
    if not opener and (word := _THINKING.search(header)):  # every reply opens one
        opening = [found.start() for found in MARKER.finditer(header) if found.start() <= word.start()]
        opener = header[opening[-1] :].strip() if opening else ""
    opener = opener or prompt[len(header) :].strip()

    ending, plain = between(thinking, THOUGHT, ANSWER), before[len(header) :].strip()
    if ending is None or ending.strip() in plain:  # it runs on into a call, or into the answer's opener
        text = rest if ending is None else ending
        closers = [each for each in starts(text)[:2] if _THINKING.search(each)] or starts(text)
        closer = closers[0] if closers else ending or ""
        ending = text[: len(text) - len(text[len(closer) :].lstrip())]
    elif plain:
        ending = ending.rstrip().removesuffix(plain) if ending.rstrip().endswith(plain) else ending
    return (header, Reasoning(opener, ending.strip(), ending)) if ending.strip() else None


def _named(source: str, prompt: str, before: str) -> Reasoning:
    """For a template that never writes a thought. It may name the markers, or open one in its prompt."""
    if known := next((each for sign, each in NAMED_IN_TEMPLATES.items() if sign in source), None):
        return known
    for tag in MARKER.findall(prompt[len(common_start(prompt, before)) :])[:1]:
        if _THINKING.search(tag):
            closer = re.sub(r"^(<\|?|\[)", r"\1/", tag)
            return Reasoning(tag, closer, closer)
    return Reasoning()
