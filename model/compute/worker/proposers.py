"""Which proposers of draft tokens a worker has."""

from tercet.model.compute.spec_decode.ngram import NgramProposer
from tercet.model.compute.spec_decode.proposer import Proposer
from tercet.model.compute.spec_decode.suffix import SuffixProposer


def start_proposers() -> list[Proposer]:
    return [NgramProposer(), SuffixProposer()]
