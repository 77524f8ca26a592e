from array import array

from hypothesis import given
from hypothesis import strategies as st

from tercet.model.compute.spec_decode.ngram import NgramProposer
from tercet.model.compute.spec_decode.proposer import MAX_DRAFT_TOKENS
from tercet.model.compute.spec_decode.suffix import SuffixIndex, SuffixProposer
from tests.support.speculation import draft_sequence, drafted


def draft_after(proposer, prompt, reply=(), most=MAX_DRAFT_TOKENS, salt=""):
    sequence = draft_sequence(prompt, salt)
    for token in reply:
        drafted(proposer, sequence)
        sequence.tokens.append(token)
    return drafted(proposer, sequence, most)


def finish(proposer, prompt, reply, salt=""):
    sequence = draft_sequence(prompt, salt)
    sequence.tokens.extend(reply)
    proposer.release(sequence)


def test_the_longest_match_wins_over_the_latest():
    tokens = [1, 2, 3, 4, 50, 51, 9, 3, 4, 60, 1, 2, 3, 4]
    assert draft_after(NgramProposer(), tokens)[:1] == [50]


def test_bytes_that_match_across_tokens_are_no_match():
    assert draft_after(NgramProposer(), [256, 512, 768, 1024, 1280, 7, 1, 2, 3, 4]) == []


def test_a_copy_that_goes_on_earns_the_longest_drafts():
    draft = draft_after(NgramProposer(), [*range(200), 0, 1], range(2, 50))
    assert draft == list(range(50, 50 + MAX_DRAFT_TOKENS))


def test_a_short_loop_is_drafted_past_its_end():
    assert draft_after(NgramProposer(), [7, 8], [7, 8] * 30, most=6) == [7, 8, 7, 8, 7, 8]


def test_a_sequence_whose_matches_mislead_stops_drafting():
    prompt = [1, 2, 3, 4, 99, 1, 2, 3, 4]
    assert draft_after(NgramProposer(), prompt)
    reply = [token for fresh in range(100, 130) for token in (fresh, 1, 2, 3, 4)]
    assert draft_after(NgramProposer(), prompt, reply) == []


@given(
    st.lists(st.lists(st.sampled_from([0, 1, 256, 257]), min_size=1, max_size=40), min_size=1),
)
def test_a_draft_token_is_always_what_once_followed_the_last_two_tokens(steps):
    proposer, sequence = NgramProposer(), draft_sequence([])
    for tokens in steps:
        sequence.tokens.extend(tokens)
        text = list(sequence.tokens)
        for token in drafted(proposer, sequence, 1):
            assert [*text[-2:], token] in [text[i : i + 3] for i in range(len(text))]


def test_an_earlier_reply_is_drafted_from_its_start_to_its_end_and_no_further():
    proposer = SuffixProposer(1024)
    finish(proposer, range(40), range(100, 130))
    finish(proposer, range(500, 540), range(600, 630))
    assert draft_after(proposer, [9, 9, *range(20, 40)], most=3) == [100, 101, 102]
    assert draft_after(proposer, [7, 7], range(100, 127)) == [127, 128, 129]


def test_one_salts_replies_are_never_drafted_for_another():
    proposer = SuffixProposer(1024)
    finish(proposer, range(40), range(100, 130), salt="ann")
    assert draft_after(proposer, range(40), most=2, salt="ann") == [100, 101]
    assert draft_after(proposer, range(40), salt="bob") == []


def test_a_place_that_another_salt_has_overwritten_is_no_longer_read():
    proposer = SuffixProposer(256)
    finish(proposer, range(16), range(100, 116), salt="ann")
    follower = draft_sequence(range(16), "ann")
    assert drafted(proposer, follower, 1) == [100]
    for _ in range(8):
        finish(proposer, range(200, 216), range(300, 316), salt="bob")
    assert drafted(proposer, follower) == []


@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.lists(st.integers(0, 1), max_size=12))),
    st.lists(st.integers(0, 1), max_size=16),
)
def test_whatever_a_full_index_finds_is_from_a_reply_with_that_salt(replies, latest):
    index = SuffixIndex(64)
    for salt, tokens in replies:
        index.add(salt, array("i", tokens))
    if match := index.find("a", array("i", latest)):
        found = bytes(latest[-match.length :] + index.read("a", match.source, 8))
        assert len(found) > match.length
        assert any(found in bytes(tokens) for salt, tokens in replies if salt == "a")
