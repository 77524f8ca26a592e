"""One request: its timeline, its cache miss, its output and its calls."""

import json
import time
from difflib import SequenceMatcher
from itertools import pairwise

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from tercet.ops.console.render.requests import PHASE_COLOURS, stage
from tercet.ops.console.render.text import (
    AMBER,
    BLUE,
    FAINT,
    GREEN,
    GREY,
    RED,
    VIOLET,
    duration,
    figure,
    fit,
    harmless,
    lines,
    one_line,
)
from tercet.ops.console.views import CacheMiss, Output, Part, Record, Row, ToolResult

_MEANINGS = {
    "arrived": "ingress opened its scope",
    "tokenized": "the tokenizer had its prompt",
    "queued": "it joined the queue",
    "started": "work on it began",
    "first token": "its first output was ready",
    "aborted": "its handle was marked",
    "retired": "its last event was sent",
    "released": "its KV was let go",
    "closed": "its reader left the scope",
}
_VERDICTS = {
    "hit": "The whole prompt was in the cache.",
    "cold": "The cache held no prompt to compare it with.",
    "extended": "It goes on where the closest cached prompt ends; the rest was new.",
    "diverged": "It left the closest cached prompt at token {shared:,}{where}.",
    "retokenized": "At token {shared:,}{where}, the same text was cut into other tokens.",
    "unusable": "The cache had more, but the prompt had to be scored or there was no room to copy.",
    "between_snapshots": "The whole prompt was the start of a cached one.",
    "lost": "More of it had been computed before.",
}
_ON_DISK = (
    "The closest prompt is only on disk, which keeps no text. It ends or differs near token "
    "{shared:,}{where}."
)
_LOSSES = {
    "evicted": " It could have resumed at token {lost:,}, but that was evicted for {request}.",
    "flushed": " It could have resumed at token {lost:,}, but the cache was flushed.",
    "restarted": " It could have resumed at token {lost:,}, but the worker was restarted.",
    "slow_disk": " The disk has {lost:,} tokens, but reading them is slower than computing them.",
}
_SNAPSHOTS = " This model resumes only at a snapshot, so {:,} of the tokens in common went unused."
_SHOWN_CHARACTERS = 20_000
_AGREEING_CHARACTERS = 12


def title(row: Row) -> Text:
    key = f"  key {row.key}" if row.key else ""
    when = time.strftime("%T", time.localtime(row.time))
    model = f"  {row.model}" if row.model else ""
    facts = f"  {row.path or '-'} by {row.via}{model}{key}  {when}"
    return Text.assemble((row.id, "bold"), "  ", stage(row), (facts, GREY), no_wrap=True)


def summary(record: Record) -> Text:
    row, detail = record.request, record.detail
    text = Text.assemble(
        *((figure(row.prompt_tokens), "bold"), " prompt tokens, "),
        *((figure(row.cached_tokens), f"bold {BLUE}"), " cached; "),
        *((figure(row.output_tokens), f"bold {GREEN}"), f" out in {duration(row.seconds)}"),
    )
    if detail.error:
        text.append(f"\n{detail.error}", RED)
    if detail.repairs:
        text.append(f"\nRepaired: {', '.join(detail.repairs)}", AMBER)
    if detail.clipped:
        text.append("\nIt was too large for the history, which kept only parts.", AMBER)
    return text


def timeline(row: Row, width: int) -> Text:
    marks = [*row.timeline.items(), *([("now", row.seconds)] if row.live else [])]
    whole = max(moment for _, moment in marks) or 1
    meaning_width = 30 if width >= 76 else 0
    room = max(width - 29 - meaning_width, 4)
    rows, colour = [], AMBER
    for (earlier, start), (mark, end) in pairwise([("", 0.0), *marks]):
        colour = RED if colour == RED else PHASE_COLOURS.get(earlier, colour)
        left = min(int(start / whole * room), room - 1)
        length = round(end / whole * room) - left
        picture = Text(" " * left) + Text("━" * length or "╸", colour)
        rows.append(
            Text.assemble(
                (f"{mark:<12}", f"bold {RED}" if mark == "aborted" else ""),
                f"{duration(end):>7} ",
                (f"{'+' + duration(end - start) if earlier else '':>8} ", GREY),
                fit(picture, room),
                (f" {_MEANINGS.get(mark, '')}" if meaning_width else "", GREY),
            )
        )
    return lines(rows)


def cache(record: Record, width: int, *, gateway: bool, in_full: bool = True) -> RenderableType:
    miss = record.detail.cache
    if miss is None:
        if gateway:
            return Text("A gateway has no cache to look into: its upstream does.", GREY)
        return Text("It has not been matched against the cache: it never began to run.", GREY)
    where = ", in the system text and tools" if miss.in_system else ""
    reused = f"{miss.position:,} of {miss.prompt_tokens:,} tokens came from the cache. "
    sentence = _ON_DISK if miss.on_disk and miss.verdict == "extended" else _VERDICTS[miss.verdict]
    verdict = Text.assemble(
        (reused, f"bold {BLUE}"),
        sentence.format(shared=miss.shared, where=where),
        _why_unused(miss),
    )
    if miss.verdict in ("hit", "cold", "between_snapshots", "lost"):
        return verdict
    parts: list[RenderableType] = [verdict, Text(), _fork(miss, width)]
    if in_full:
        has_rival = bool(miss.cached)
        sides = _columns("This prompt", *["The closest cached one"] * has_rival)
        common = Text(miss.common, GREY)
        ours, theirs = _differences(miss.this, miss.cached)
        sides.add_row(Text.assemble(common, ours), *[Text.assemble(common, theirs)] * has_rival)
        parts += [Text(), sides]
    return Group(*parts)


def _why_unused(miss: CacheMiss) -> str:
    if miss.lost_because is not None:
        return _LOSSES[miss.lost_because].format(lost=miss.lost, request=miss.evicted_for)
    unused = miss.shared - miss.position
    return _SNAPSHOTS.format(unused) if unused and miss.verdict != "unusable" else ""


def outputs(record: Record) -> RenderableType:
    tables: list[RenderableType] = []
    several = len(record.detail.outputs) > 1
    for choice, output in enumerate(record.detail.outputs):
        which = f", choice {choice}" * several
        table = _columns(f"Raw output{which}", "What the parser made of it")
        raw = Text("The upstream sent events, not raw text.", GREY)
        table.add_row(raw if output.raw is None else _clipped(output.raw), _parsed(output))
        tables.append(table)
    return Group(*tables) if tables else Text("There is no output.", GREY)


def calls(record: Record) -> RenderableType:
    made = [p for output in record.detail.outputs for p in output.parts if p.kind == "call"]
    parts: list[RenderableType] = []
    if made:
        table = _columns("The model's call", "What the client sent back")
        for call in made:
            table.add_row(_call(call), _result(call.result), end_section=True)
        parts.append(table)
    if record.detail.results:
        table = _columns("Results that this request brought")
        for result in record.detail.results:
            head = Text(f"for {result.call_id}\n", GREY)
            table.add_row(head + _clipped(result.text, RED * result.is_error), end_section=True)
        parts.append(table)
    return Group(*parts) if parts else Text("It made no tool calls, and brought no results.", GREY)


def prompt(record: Record) -> str:
    if record.detail.prompts:
        return "\n\n──── the next prompt ────\n\n".join(record.detail.prompts)
    if record.detail.upstream:
        return "The upstream rendered the prompt. The upstream view has what it was sent."
    body = _pretty(record.detail.body) if record.detail.body else record.detail.unparsed_body
    if record.detail.error and body:
        return f"It failed before a prompt was rendered. This is its body:\n\n{body}"
    return "No prompt has been rendered for this request."


def upstream(record: Record) -> str:
    exchange = record.detail.upstream
    if exchange is None:
        return "Nothing was sent upstream for this request."
    return f"──── sent ────\n{_pretty(exchange.sent)}\n\n──── came back ────\n{exchange.received}"


def _fork(miss: CacheMiss, width: int) -> Text:
    """The two prompts one above the other, with the point where they part in the same column."""
    before = Text(one_line(miss.common), GREY)
    room = max((width - 8) * 2 // 5, 2)
    if before.cell_len > room:
        while before.cell_len >= room:
            before = before[1:]
        before = Text("…", GREY) + before
    ours, theirs = _differences(one_line(miss.this), one_line(miss.cached))
    rows = [
        Text.assemble("this    ", before, ours),
        Text.assemble("cached  ", before, theirs or ("(it ends here)", GREY)),
        Text(" " * (8 + before.cell_len)) + Text(f"▲ token {miss.shared:,}", f"bold {AMBER}"),
    ]
    return lines(fit(row, width) for row in rows)


def _differences(this: str, cached: str) -> tuple[Text, Text]:
    """Where the two soon agree again, as after a timestamp, only the difference is highlighted."""
    runs = SequenceMatcher(None, this, cached, autojunk=False).get_matching_blocks()
    again = next((run for run in runs if run.size >= _AGREEING_CHARACTERS), None)
    if again is None:
        return Text(this, GREEN), Text(cached, RED)
    return (
        Text.assemble((this[: again.a], f"bold reverse {GREEN}"), this[again.a :]),
        Text.assemble((cached[: again.b], f"bold reverse {RED}"), cached[again.b :]),
    )


def _columns(*headers: str) -> Table:
    table = Table(box=box.ROUNDED, expand=True, border_style=FAINT, header_style="bold")
    for header in headers:
        table.add_column(Text(header), ratio=1, overflow="fold")
    return table


def _parsed(output: Output) -> Text:
    parts = []
    for part in output.parts:
        if part.kind == "call":
            parts.append(_call(part))
        else:
            is_text = part.kind == "text"
            label = Text(f"{part.kind}\n", f"bold {GREEN if is_text else VIOLET}")
            parts.append(Text.assemble(label, _clipped(part.text, "" if is_text else GREY)))
    if output.finish:
        parts.append(Text(f"finished: {output.finish}", GREY))
    return Text("\n\n").join(parts)


def _call(call: Part) -> Text:
    return Text.assemble(
        (f"⚙ {call.name}", f"bold {AMBER}"),
        ("" if call.closed else "  unfinished", RED),
        (f"\n{call.call_id}\n", GREY),
        _clipped(_pretty(call.text)),
    )


def _result(result: ToolResult | None) -> Text:
    if result is None:
        return Text("Nothing so far.", GREY)
    label = ("✗ error", f"bold {RED}") if result.is_error else ("✓ result", f"bold {GREEN}")
    return Text.assemble(label, (f"\nin {result.request_id}\n", GREY), _clipped(result.text))


def _pretty(text: str) -> str:
    try:
        # Decoding undoes escapes, and may so bring back what `harmless` exists to keep out.
        return harmless(json.dumps(json.loads(text), indent=2, ensure_ascii=False))
    except (ValueError, RecursionError):
        return text


def _clipped(text: str, style: str = "") -> Text:
    """Wrapping a megabyte would freeze the screen."""
    if len(text) <= _SHOWN_CHARACTERS:
        return Text(text, style)
    half = _SHOWN_CHARACTERS // 2
    gap = f"\n[{len(text) - 2 * half:,} characters more; --json has them]\n"
    return Text.assemble((text[:half], style), (gap, AMBER), (text[-half:], style))
