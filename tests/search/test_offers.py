"""The frontier in two dimensions, from which an application chooses."""

import cascader
from cascader.frontends.loader import load_graph
from cascader.options import ReadOptions, SearchOptions
from cascader.program.kept import kept_buffers
from cascader.search.frontier import Frontier
from cascader.search.offers import offer_within, offers_of, taken
from cascader.search.residency import ResidentFrontier
from tests.support import sample_models
from tests.support.firmware import saved


def test_residents_lie_beside_an_offers_bytes_and_gain_what_was_promised(tmp_path):
    device = cascader.EthosuDeviceConfig(board="himax-we2").device
    graph = load_graph(saved(sample_models.classifier, tmp_path), device, ReadOptions())
    frontier = ResidentFrontier(Frontier(graph, device, SearchOptions(resident_weights=True)))
    offers = offers_of(frontier)
    assert offer_within(frontier, min(each.sram_bytes for each in offers) - 1) is None
    for offer in offers:
        outcome = taken(frontier, offer, offer.gains)
        kept = sum(b.size for b in kept_buffers(outcome.program, device.arena, ()))
        assert 0 < kept <= sum(gain.size for gain in offer.gains)
        assert outcome.sram_bytes - kept <= offer.sram_bytes
        promised = offer.cycles - sum(gain.cycles for gain in offer.gains)
        assert outcome.cycles <= 1.05 * promised < offer.cycles
