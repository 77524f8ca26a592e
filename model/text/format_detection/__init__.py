"""Finds a checkpoint's tool format at start-up. The model's output is never used to guess it.

1. `named_format` looks the model's type and its chat template's markers up in `TOOL_FORMATS`.
2. `round_trip` renders a call, a thought and an answer with the template, and parses them back.
3. If they don't come back, `derivation` describes the format that the template itself writes, and
   that is tried in the same way.
4. A chat template may render no call or no thought. If the checkpoint's `response_template`
   describes one that the format doesn't read, a format is derived from that, and tried too.

Whatever still doesn't come back is a warning at start-up.
"""

from collections.abc import Collection
from dataclasses import replace

from tercet.model.text.format_detection.derivation import Underivable, derive_format
from tercet.model.text.format_detection.response_template import StatedSyntax
from tercet.model.text.format_detection.round_trip import ADVICE, RoundTrip, reads_calls, round_trip
from tercet.model.text.templates.chat import Renderer
from tercet.model.text.templates.template_renderer import TemplateRenderer
from tercet.model.text.tool_formats import TOOL_FORMATS, ToolFormat
from tercet.model.text.tool_formats.described import DescribedFormat

__all__ = ["RoundTrip", "best_format", "named_format", "round_trip"]


def named_format(model_type: str, template: str) -> ToolFormat:
    """A template with no known markers gets SmolLM2's format, which our tool prompt teaches."""
    formats = TOOL_FORMATS.values()
    matches = [each for each in formats if model_type in each.model_types]
    for each in formats:
        if any(all(marker in template for marker in markers) for markers in each.signatures):
            matches.append(each)
    return matches[0] if matches else TOOL_FORMATS["smollm2"]


def best_format(
    renderer: Renderer, named: ToolFormat, stops: Collection[str], response_template: object
) -> RoundTrip:
    """The round trip of the named format, or of a derived one that reads more of a reply."""
    trip = round_trip(renderer, named, stops)
    if not isinstance(renderer, TemplateRenderer):
        return trip
    if not trip.parses and (derived := derive_format(renderer, stops)):
        other = round_trip(renderer.with_format(derived), derived, stops)
        trip = other if other.parses else trip
    if response_template is None:
        return trip
    return _with_response_template(trip, renderer, stops, response_template)


def _with_response_template(
    trip: RoundTrip, renderer: TemplateRenderer, stops: Collection[str], response_template: object
) -> RoundTrip:
    """What the chat template shows can be checked, so only the rest is taken on trust."""
    try:
        stated = StatedSyntax.read(response_template)
    except Underivable as error:
        return _warned(trip, f"The checkpoint's response_template is ignored: {error}.")
    shows = renderer.supports

    def misses_calls(tool_format: ToolFormat) -> bool:
        are_read = shows.calls or (stated.calls and reads_calls(tool_format, stated.calls))
        return stated.has_calls and not are_read

    tool_format = trip.tool_format
    if stated.calls and (trip.warnings or misses_calls(tool_format)):
        tool_format = DescribedFormat(
            name="response_template",
            calls=stated.calls,
            stop_markers=stated.stop_markers,
            think_open=tool_format.think_open,
            think_close=tool_format.think_close,
            framing=stated.framing,
            calls_are_stated=True,
        )
    # The stated calls may be at odds with the chat template's, while the stated reasoning is not.
    for candidate in (tool_format, trip.tool_format):
        if stated.think_tags and (trip.warnings or not shows.reasoning):
            candidate = candidate.with_stated_think_tags(*stated.think_tags)
        other = round_trip(renderer.with_format(candidate), candidate, stops)
        if other.parses:
            trip = other
            break
    if not misses_calls(trip.tool_format):
        return trip
    return _warned(
        trip,
        "Tool calls will probably fail: no format can be derived for the calls that the "
        f"checkpoint's response_template describes. {ADVICE}",
    )


def _warned(trip: RoundTrip, warning: str) -> RoundTrip:
    return replace(trip, warnings=(*trip.warnings, warning))
