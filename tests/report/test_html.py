"""The HTML page, used in a browser by mouse, keyboard and touch, and held to the terminal."""

import json
import re
import shlex
import shutil
from collections import Counter

import pytest
from msgspec.structs import replace

import cascader
from cascader.report.html import render_html
from cascader.report.occupancy import find_peak
from tests.support.commands import run, words
from tests.support.stand_in import StandIn, built
from tests.support.tflite_models import ModelBuilder

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
RESERVE = 16384
DESKTOP = {"viewport": {"width": 1300, "height": 900}}
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
CUT_OFF = """() => {
  const select = document.querySelector("select"), pen = new OffscreenCanvas(1, 1).getContext("2d");
  pen.font = select ? getComputedStyle(select).font : "";
  const found = [...(select?.options ?? [])].map((option) => option.text)
    .filter((text) => pen.measureText(text).width > select.clientWidth - 40);
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  const range = new Range();
  for (let node; (node = walker.nextNode()); ) {
    range.selectNode(node);
    const own = range.getBoundingClientRect(), parent = node.parentElement;
    if (!own.width || !node.data.trim() || parent.closest("#graph, select")) continue;
    const box = parent.closest(".scroll, svg, section, body").getBoundingClientRect();
    if (own.left < box.left - 1 || own.right > box.right + 1) found.push(node.data);
  }
  return found;
}"""


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


class Visit:
    """A command's page in a tab of its own, beside what the command printed."""

    def __init__(self, browser, file, report, screen):
        self.report, self.errors = report, []
        self.page = browser.new_page(**screen)
        self.page.set_default_timeout(60_000)
        self.page.on("pageerror", self.errors.append)
        self.page.goto(file.as_uri())
        self.page.wait_for_selector("body[data-plan]")

    @property
    def index(self):
        return int(self.page.get_attribute("body", "data-plan"))

    def shows(self, index):
        self.page.wait_for_selector(f"body[data-plan='{index}']")

    def pick(self, index):
        self.page.select_option("#plan", index=index)
        self.shows(index)

    def texts(self, selector):
        return self.page.locator(selector).all_text_contents()

    def each(self, selector, expression):
        return self.page.eval_on_selector_all(selector, f"all => all.map(it => {expression})")

    def rows(self, table):
        return self.each(f"{table} tbody tr", "[...it.cells].map(cell => cell.textContent)")

    def column(self, table, heading):
        return self.texts(f"{table} td[data-heading='{heading}']")

    def cut_off(self):
        """Text that reaches past the screen, or past a box that hides it. The graph scrolls."""
        return self.page.evaluate(CUT_OFF)

    def times(self):
        return [text for text in self.texts("#timeline text") if text.endswith(" ms")]

    def box(self, selector):
        """Of the first that is displayed, once it is in the middle of the screen."""
        found = self.page.locator(f"{selector} >> visible=true").first
        found.evaluate("it => it.scrollIntoView({block: 'center'})")
        self.page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        return found.bounding_box()

    def middle(self, selector):
        box = self.box(selector)
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


@pytest.fixture(scope="module")
def budget(planner):
    """The second plan fits it, and the last does not."""
    return planner.frontier[1].sram_bytes + RESERVE


@pytest.fixture(scope="module")
def written(model, budget, tmp_path_factory):
    """Runs `plan` once for each set of flags, with a reserve and a budget."""
    made = {}

    def write(*flags):
        if flags not in made:
            file = tmp_path_factory.mktemp("page") / "page.html"
            limits = ("-d", "ethos-u55-128", "--sram", budget, "--reserve", RESERVE)
            made[flags] = (
                file,
                run("plan", model, *limits, *flags, "--html", file, columns=400).output,
            )
        return made[flags]

    return write


@pytest.fixture
def visit(browser, written):
    visits = []

    def start(*flags, screen=DESKTOP, of=None):
        """`of` is a page and its report, in place of the usual model's."""
        visits.append(Visit(browser, *(of or written(*flags)), screen))
        return visits[-1]

    yield start
    for each in visits:
        each.page.close()
        assert each.errors == []


def plans_of(planner):
    return [planner.choose(point.sram_bytes) for point in planner.frontier]


def section(report, title):
    """The lines under a heading of the terminal's report."""
    return report.partition(f"\n{title}")[2].partition("\n\n")[0].splitlines()[1:]


def test_the_page_refers_to_nothing_outside_itself(written):
    page = written()[0].read_text(encoding="utf-8")
    assert set(re.findall(r"\w+://[^\"\s]+", page)) == {"http://www.w3.org/2000/svg"}
    assert "default-src 'none'" in page


def test_the_page_hardly_grows_with_the_steps(planner):
    plan = planner.choose(None, "size")
    long = replace(plan, steps=plan.steps * (30_000 // len(plan.steps)))
    assert len(render_html(planner, long)) < len(render_html(planner, plan)) + 25_000


@pytest.mark.parametrize(
    "flags", [(), ("--optimise", "size", "--separate-io-regions", "--integer-io", "--verbose")]
)
def test_it_says_what_the_terminal_says(visit, flags):
    seen = visit(*flags)
    top = [*seen.texts("#warnings p, #headline, #figures th, #figures td, #faults p, #remarks p")]
    assert words(" ".join(top)) == words(seen.report.partition("\n\n")[0])
    assert " fits " in seen.texts("#headline")[0] and "to spare" in " ".join(top)
    for selector, title in (("#advice li", "What would help"), ("#assumptions li", "Assumptions")):
        assert seen.texts(selector) == [line[4:] for line in section(seen.report, title)] != []
    peak = [words(" ".join(row)) for row in seen.rows("#peak")]
    assert peak == [words(line) for line in section(seen.report, "At the peak")[1:]]
    assert f"At the peak  {seen.texts('#peak-place')[0]}\n" in seen.report
    if flags:
        assert "inputs and outputs" in " ".join(top)
        assert all("--optimise performance" in a for a in seen.texts("#advice li") if "--sram" in a)


def test_it_marks_the_budget_and_the_plans_that_miss_it(visit, planner, budget):
    seen = visit()
    [line] = filter(None, seen.each(".frontier .budget", "it.getBoundingClientRect().x"))
    dots = seen.each(".dot", "[it.getBoundingClientRect(), it.classList.value]")
    dots = [(box["x"] + box["width"] / 2, "missed" in marks) for box, marks in dots if box["width"]]
    missing = [point.sram_bytes + RESERVE > budget for point in planner.frontier]
    assert [missed for _, missed in dots] == missing and any(missing)
    assert all(x >= line - 2 if missed else x <= line + 2 for x, missed in dots)
    seen.pick(len(dots) - 1)
    excess = planner.frontier[-1].sram_bytes + RESERVE - budget
    assert "misses its limits" in seen.texts("#headline")[0]
    assert seen.texts("#faults p")[0].startswith("--sram is missed")
    assert f"{excess:,} too many" in seen.rows("#figures")[0][-1]


@pytest.mark.parametrize("flags", [(), ("--optimise", "size", "--without", "reorder,prefetch")])
def test_the_command_gives_the_plan_that_is_shown(visit, flags):
    seen = visit(*flags)
    for index in {0, seen.index, len(seen.texts("option")) - 1}:
        seen.pick(index)
        _, *arguments = shlex.split(seen.texts("#command")[0])
        assert "--exact-only" not in arguments
        plan = json.loads(run(*arguments, "--json", "-").stdout)
        assert seen.rows("#figures")[0][1] == f"{plan['summary']['total_sram_bytes']:,}"
        assert seen.column("#parts", "Cycles") == [f"{p['cycles']:,}" for p in plan["parts"]]
    seen.page.click("#copy")
    assert seen.page.evaluate("getSelection().toString()") == seen.texts("#command")[0]


def test_a_click_on_each_point_shows_its_buffers_and_its_peak(visit, planner):
    seen = visit()
    for index, plan in enumerate(plans_of(planner)):
        seen.page.mouse.click(*seen.middle(f".dot >> visible=true >> nth={index}"))
        seen.shows(index)
        assert len(seen.texts("#graph circle")) == len(plan.parts)
        boxes = seen.each(
            "#memory .buffer", "[it.tip, it.getBBox().x, it.getBBox().width, it.matches('.peak')]"
        )

        def places(buffers):
            return Counter(f"{b.size:,} bytes at {b.offset:#x}" for b in buffers)

        def drawn(which):
            return Counter(tip.split("\n")[2] for tip, *rest in boxes if which(*rest))  # noqa: B023

        [marker] = seen.each("#memory .marker", "it.getBBox().x + 4")
        peak = places(find_peak(plan).buffers)
        assert drawn(lambda *_: True) == places(b for b in plan.buffers if b.memory == "sram")
        assert drawn(lambda x, width, _: x <= marker <= x + width) == peak  # noqa: B023
        assert drawn(lambda x, width, is_outlined: is_outlined) == peak
        names = {tip.split("\n")[0] for tip, *_ in boxes if "input or output" not in tip}
        assert names <= {row[1] for row in seen.rows("#parts")}


def test_the_table_sorts_filters_by_id_and_follows_the_pointer(visit):
    seen = visit()
    seen.page.click("#parts th:has-text('Cycles')")
    cycles = [int(cell.replace(",", "")) for cell in seen.column("#parts", "Cycles")]
    assert cycles == sorted(cycles, reverse=True)
    seen.page.mouse.move(*seen.middle("#graph circle"))
    assert seen.each("tr.lit", "it.cells[0].textContent") == ["0"]
    seen.page.mouse.move(*seen.middle("#peak tbody tr"))
    assert len(seen.texts("#memory .peak.lit")) == 1
    for wanted, column, found in (("ADD", 2, "add"), ("3", 0, "3")):
        seen.page.fill("#filter", wanted)
        assert [row[column] for row in seen.rows("#parts")] == [found]


def test_zooming_separates_steps_and_every_part_has_a_bar(visit, planner):
    seen = visit(screen=PHONE)
    seen.pick(0)
    parts = {f"part{part.id}" for part in plans_of(planner)[0].parts if part.target != "inline"}

    def bars():
        return seen.each("#timeline .step", "[it.dataset.keys.split(' '), it.tip]")

    assert {key for keys, _ in bars() for key in keys} == parts
    assert any("the longest of" in tip for _, tip in bars())
    for part in sorted(parts):
        seen.page.focus(f"#parts tr[data-keys='{part}'] button")
        seen.page.keyboard.press("Enter")
        assert any(keys == [part] and "the longest" not in tip for keys, tip in bars())


def test_a_tooltip_goes_when_what_it_describes_does(visit):
    seen = visit()
    mouse, tip = seen.page.mouse, seen.page.locator("#tip")
    x, y = seen.middle("#memory .peak")
    mouse.move(x, y)
    mouse.down()
    mouse.move(x + 40, y)
    assert tip.is_visible()
    mouse.up()
    assert tip.is_hidden() and seen.times()[0] != "0 ms"
    mouse.move(x, y)
    assert tip.is_visible()
    seen.page.evaluate("location.hash = 'plan=0'")
    seen.shows(0)
    assert tip.is_hidden()


def test_the_url_holds_the_choice(visit):
    seen = visit()
    seen.page.click("#smaller")
    seen.shows(0)
    seen.pick(2)
    for move, index in ((seen.page.go_back, 0), (seen.page.reload, 0), (seen.page.go_back, 1)):
        move()
        seen.shows(index)
        assert seen.each("#plan", "it.selectedIndex") == [index]
    seen.page.evaluate("location.hash = 'plan=999'")
    seen.shows(1)


def test_arrow_keys_belong_to_what_has_the_focus(visit):
    seen = visit()
    keyboard = seen.page.keyboard
    seen.page.focus("#timeline")
    keyboard.press("+")
    zoomed = seen.times()
    keyboard.press("ArrowRight")
    assert seen.times() != zoomed
    keyboard.press("Escape")
    assert seen.times()[0] == "0 ms"
    seen.page.mouse.click(*seen.middle("#graph"))
    keyboard.press("ArrowRight")
    assert "#" not in seen.page.url
    seen.page.focus("#frontier")
    keyboard.press("ArrowRight")
    seen.shows(2)


def test_on_a_phone_it_can_be_read_tapped_and_zoomed(visit):
    seen = visit(screen=PHONE)
    page = seen.page
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    scale = "Math.hypot(it.getScreenCTM().a, it.getScreenCTM().b)"
    size = (
        f"it.getBoundingClientRect().width && parseFloat(getComputedStyle(it).fontSize) * {scale}"
    )
    assert min(filter(None, seen.each("svg text", size))) >= 11
    assert min(seen.each("nav > *, .zoom button", "it.offsetHeight")) >= 40
    page.touchscreen.tap(*seen.middle(".dot"))
    seen.shows(0)
    page.touchscreen.tap(*seen.middle("#memory .peak"))
    tip = page.locator("#tip")
    assert "bytes at" in tip.inner_text() and tip.bounding_box()["x"] >= 0
    assert tip.bounding_box()["x"] + tip.bounding_box()["width"] <= 390
    page.tap("#zoom-in")
    assert seen.times()[0] != "0 ms"
    page.tap("#unzoom")
    x, y = seen.middle("#timeline")
    finger = page.context.new_cdp_session(page)
    for kind, distance in (("Start", 0), ("Move", 30), ("Move", 90), ("End", None)):
        points = [] if distance is None else [{"x": x + distance, "y": y}]
        finger.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
    assert seen.times()[0] != "0 ms"


def test_every_colour_has_a_legend(visit):
    seen = visit()
    for index in (0, len(seen.texts("option")) - 1):
        seen.pick(index)
        for chart in ("memory", "timeline", "graph"):
            used = seen.each(f"#{chart} :is(rect, circle)", "getComputedStyle(it).fill")
            shown = seen.each(f"#{chart}-legend i", "getComputedStyle(it).backgroundColor")
            assert set(used) <= set(shown)


def test_names_stay_text(visit, hostile_name):
    seen = visit()
    assert seen.texts("img, b") == []
    assert seen.texts("h1") == ["<b>&.tflite on ethos-u55-128"]
    assert seen.rows("#parts")[0][1] == hostile_name.replace("\x1b", "\\x1b")


def page_of(model, *flags):
    file = model.with_suffix(".html")
    return file, run("plan", model, *flags, "--html", file, columns=400).output


def plan_for(*arguments):
    return json.loads(run(*arguments, "--json", "-").stdout)


def command_of(seen):
    return shlex.split(seen.texts("#command")[0])[1:]


@pytest.fixture(scope="module")
def on_npu(tmp_path_factory):
    """Bound by flash, and with names as long as converters make them."""
    model = ModelBuilder()
    x = model.input((1, 24, 24, 3))
    for number, depth in enumerate((16, 32, 32, 8)):
        x = model.conv(x, depth)
        model.graph.tensors[x.index].name = f"model/batch_normalization_{number}/FusedBatchNormV3"
    return model.save(tmp_path_factory.mktemp("on_npu") / "model.tflite", x)


@pytest.fixture(scope="module")
def between(on_npu):
    """A page that opens at the smallest plan, with a budget that lies between two points."""
    points = plan_for("plan", on_npu, "--board", "himax-we2")["frontier"]
    flags = ("--board", "himax-we2", "--sram", points[-1]["total_sram_bytes"] - 16)
    return flags, page_of(on_npu, *flags, "--optimise", "size")


@pytest.mark.parametrize("screen", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_the_cpu_s_operators_have_a_table_with_their_whole_reasons(visit, tmp_path, screen):
    model = ModelBuilder("float32")
    x = model.conv(model.input((1, 8, 8, 3)), 4)
    model.graph.tensors[x.index].name = "functional_1/conv2d/BiasAdd/ReadVariableOp;" * 4
    page = page_of(model.save(tmp_path / "model.tflite", model.max_pool(model.conv(x, 4), 2)))
    seen = visit(screen=screen, of=page)
    shown = [words(" ".join(row)) for row in seen.rows("#cpu")]
    assert shown == [words(line) for line in section(seen.report, "On the CPU")[1:]]
    assert len(shown) == 2 and seen.page.is_visible("#cpu") and seen.cut_off() == []
    assert shown[0].startswith("0-1 conv2d") and shown[0].endswith("a tensor of each is float32")


def test_the_plan_that_the_budget_gives_is_there_and_is_marked(visit, on_npu, between):
    flags, page = between
    seen, best = visit(of=page), plan_for("plan", on_npu, *flags)["summary"]
    [index] = [n for n, text in enumerate(seen.texts("option")) if "best fit" in text]
    assert index != seen.index and seen.page.is_hidden("#cpu")
    assert seen.each(".wide .dot", "it.matches('.fastest')").index(True) == index
    seen.pick(index)
    assert seen.rows("#figures")[3][:2] == ["NPU", f"{best['cycles']:,}"]
    assert seen.page.is_visible("#best") and "faster plan" in seen.page.inner_text("#between")


def test_a_plan_whose_arena_is_over_the_limit_does_not_fit(visit, on_npu, between):
    flags, page = between
    seen, limit = visit(of=page), flags[-1]
    for index in range(len(seen.texts("option"))):
        seen.pick(index)
        arena = int(seen.rows("#figures")[1][1].replace(",", ""))
        assert (" fits " in seen.texts("#headline")[0]) == (arena <= limit)
        assert seen.page.get_attribute("#verdict", "class") == ("fits", "missed")[arena > limit]
        assert bool(seen.texts("#faults p")) == (arena > limit)
    # The last plan's own bytes are within the limit: only the interpreter's take it over.
    assert plan_for(*command_of(seen))["summary"]["sram_bytes"] <= limit < arena


def test_advice_on_resident_weights_works_with_the_command_that_is_shown(visit, between):
    seen = visit(of=between[1])
    seen.pick(1)
    [advice] = [each for each in seen.texts("#advice li") if "--resident-weights" in each]
    flags, saved_ms = re.search(r"(--resident-weights.*) keeps .* about (\S+) ms", advice).groups()
    command = command_of(seen)
    assert "--sram" in flags and command[-2] == "--sram"  # which the advice's own replaces
    before, after = plan_for(*command), plan_for(*command[:-2], *flags.split())
    saved = before["summary"]["cycles"] - after["summary"]["cycles"]
    assert after["summary"]["kept_bytes"] and saved / 400e3 >= 0.9 * float(saved_ms)


def test_resident_means_kept_between_runs_and_the_command_keeps_its_format(visit, on_npu):
    def resident(seen):
        drawn = "resident" in seen.page.inner_text("#memory-legend")
        return "resident" in seen.column("#parts", "Weights"), drawn

    seen = visit(of=page_of(on_npu, "--board", "himax-we2", "--format", "c"))
    assert resident(seen) == (False, False) and "buffered" in seen.column("#parts", "Weights")
    assert command_of(seen)[-2:] == ["--format", "c"]
    seen = visit(of=page_of(on_npu, "--board", "himax-we2", "--resident-weights"))
    assert resident(seen) == (True, True)


def test_tooltips_give_a_part_the_shape_and_the_time_of_its_row(visit, between):
    seen = visit(of=between[1])
    headings = ("Id", "Output", "Stripe", "Cycles", "ms")
    for id, output, stripe, cycles, ms in zip(
        *(seen.column("#parts", h) for h in headings), strict=True
    ):
        seen.page.click(f"#parts tr[data-keys='part{id}'] button")
        for marks in ("#graph circle", "#timeline .step"):
            tips = seen.each(f"{marks}[data-keys='part{id}']", "it.tip")
            said = f"output {output}, stripe {stripe}\n{cycles} cycles, {ms} ms in all"
            assert tips and all(said in tip for tip in tips)


def test_no_plan_but_the_picked_one_is_called_chosen(visit):
    seen = visit()
    seen.pick(0)
    assert "chosen" not in " ".join(seen.texts("option"))
    assert seen.each(".wide .dot", "it.matches('.picked')").index(True) == 0


def test_sorting_goes_back_to_the_top(visit):
    seen = visit(screen={"viewport": {"width": 1300, "height": 150}})
    rows = seen.page.locator(".tall")
    assert rows.evaluate("it => (it.scrollTop = 999, it.scrollTop)") > 0
    seen.page.dispatch_event("#parts th:has-text('Cycles')", "click")
    assert rows.evaluate("it => it.scrollTop") == 0


@pytest.mark.parametrize("screen", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_no_text_is_cut_off(visit, between, screen):
    for seen in (visit(screen=screen), visit(screen=screen, of=between[1])):
        for index in (0, len(seen.texts("option")) - 1):
            seen.pick(index)
            assert seen.cut_off() == []


def test_a_profile_s_page_fits_a_phone(browser, on_npu):
    folder = on_npu.parent
    plan = cascader.probe(on_npu, board="himax-we2", output=folder / "probe.c", verify=False).plan
    (folder / "log").write_text(StandIn(plan.device).log(built(folder / "probe.c")))
    cascader.profile(folder / "log", plan, html=folder / "profile.html")
    page = browser.new_page(**PHONE)
    page.goto((folder / "profile.html").as_uri())
    shown = page.locator("#cascades td[data-heading='Measured']").all_text_contents()
    assert shown == [f"{cascade.cycles:,}" for cascade in plan.cascades]
    assert page.evaluate(CUT_OFF) == []
