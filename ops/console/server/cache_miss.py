"""Why the cache missed: the text on both sides of where a prompt left the closest cached one."""

from collections.abc import Sequence
from itertools import groupby
from os.path import commonprefix

from msgspec.structs import replace

from tercet.actors.trace import Divergence
from tercet.model.text.prompt import FIRST_STAND_IN, Prompt
from tercet.model.text.tokenizer.vocabulary import Vocabulary
from tercet.ops.console.views import CacheMiss, Verdict

_TOKENS_SHOWN = 64


def explain_miss(prompt: Prompt, divergence: Divergence, vocabulary: Vocabulary) -> CacheMiss:
    position, shared, theirs = divergence.position, divergence.shared, list(divergence.cached)
    loss = divergence.loss
    tokens = prompt.cache_tokens()
    before = tokens[max(0, shared - _TOKENS_SHOWN) : shared]
    ours = tokens[shared : shared + _TOKENS_SHOWN]

    def decode(tokens: Sequence[int]) -> str:
        pieces: list[bytes] = []
        for in_image, group in groupby(tokens, lambda token: token >= FIRST_STAND_IN):
            run = list(group)
            pieces += [b"[image %x]" % run[0]] if in_image else map(vocabulary.token_bytes, run)
        return b"".join(pieces).decode(errors="ignore")

    # Spelt with what comes before, since tokens may part in the middle of a character or a word.
    this, cached = decode(before + ours), decode(before + theirs)
    common = commonprefix([this, cached])  # noqa: RUF071 (by character, as wanted)
    this, cached = this[len(common) :], cached[len(common) :]

    def miss(verdict: Verdict, common: str, this: str, cached: str) -> CacheMiss:
        in_system = shared < prompt.system_end
        lost = (loss.tokens, loss.cause, loss.request_id) if loss else ()
        found = CacheMiss(
            verdict, position, shared, len(tokens), in_system, common, this, cached, *lost
        )
        return replace(found, on_disk=divergence.on_disk)

    # What is still cached says nothing of a prompt that had been cached for longer.
    if loss and loss.tokens > shared:
        return miss("lost", common, this, "")
    # The last token is always computed, for its logits.
    if shared and len(ours) == 1 and theirs[:1] in ([], ours):
        verdict: Verdict = "hit" if position == shared else "between_snapshots"
        return miss(verdict, decode(before + ours), "", "")
    if not theirs:
        return miss("extended" if shared else "cold", common, this, "")
    if theirs[0] == ours[0]:
        return miss("unusable", decode(before), decode(ours), decode(theirs))
    if not (this and cached):
        return miss("retokenized", decode(before), decode(ours), decode(theirs))
    return miss("diverged", common, this, cached)
