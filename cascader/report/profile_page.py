"""A profile as one HTML page, which needs no script."""

from cascader.board.profiling import Profile
from cascader.names import shorten
from cascader.report import board
from cascader.report.templating import fill
from cascader.report.wording import id_ranges
from cascader.version import __version__


def profile_page(profile: Profile) -> str:
    cycles = (max(each.measured_cycles or 0, each.estimated_cycles) for each in profile.cascades)
    return fill(
        "profile.html",
        profile=profile,
        headline=board.profile_headline(profile),
        timing=list(board.timing_sentences(profile)),
        wrong=board.wrong_sentences(profile.first_wrong) if profile.first_wrong else (),
        bounds=board.by_bound(profile),
        longest=max(*cycles, 1),
        names=shorten(layer for each in profile.cascades for layer in each.layers),
        ports=board.PORTS,
        ratio=board.ratio,
        traffic=board.traffic_cell,
        id_ranges=id_ranges,
        version=__version__,
    )
