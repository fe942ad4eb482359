"""The HTML report in a real Chromium, opened from a file."""

import io
import json
import os
import shutil

import PIL.Image
import pytest

from rllib_llm.cli.main import main
from tests.reporting.browser import NO_CHROMIUM, chromium
from tests.reporting.pages import BREAKOUT, episode, write_seeds

pytestmark = pytest.mark.slow
PICTURE = "0123456789abcdef"
SHOWN = BREAKOUT.replace("\u202e", r"\u202e")


def write_sweep(folder):
    jpeg = io.BytesIO()
    PIL.Image.new("RGB", (400, 20)).save(jpeg, "JPEG")
    hostile = {"question": BREAKOUT, "reference": BREAKOUT, "source": BREAKOUT}
    hostile |= {"reward_parts": json.dumps({BREAKOUT: 1}), "finish_reason": BREAKOUT}
    turns = [(BREAKOUT, f"<image:{PICTURE}>"), ("assistant", BREAKOUT + "\ud800" + "w" * 300)]
    thumbnails = [{"name": PICTURE, "jpeg": jpeg.getvalue()}]
    first = {
        "iteration_000001": [
            episode(0, 0, "Ada (1+1)", 1.0),
            episode(0, 1, "Bo", 0.25, finish_reason="length"),
            episode(1, 0, "Oslo", 0.0, question="Where to?", source="maps", reference="Lima"),
        ],
        "iteration_000003": [
            episode(2, 0, "Look", 0.75, turns, thumbnails=thumbnails, **hostile),
            episode(2, 1, BREAKOUT, None, error=BREAKOUT, **hostile),
        ],
        "evaluation/iteration_000000": [episode(0, 0, "held out", 0.5)],
    }
    second = {"iteration_000002": [episode(group, 0, "filler", 0.1) for group in range(20)]}
    rewards = {
        (lr, seed): [0.1 * seed, 0.1 * seed + gain / 2, 0.11 * seed + gain * (1 + seed / 100)]
        for lr, gain in ((0.01, 0.6), (BREAKOUT, 0.1))
        for seed in (1, 2, 3)
    }
    metrics = {"rollout/reward_failure_ratio": 0.9, f"reward/{BREAKOUT}/mean": 1.0}
    return write_seeds(folder, rewards, {0: first, 3: second}, **metrics)


def test_the_report_in_chromium(tmp_path):
    """It is one test so that one browser starts, however many processes run the tests."""
    if not shutil.which("chromium") and os.environ.get("CI") != "true":
        pytest.skip(NO_CHROMIUM)
    file = tmp_path / "report.html"
    assert main(["report", str(write_sweep(tmp_path / "<img src=a>")), "--html", str(file)]) == 0
    with chromium() as browser:
        page, requests, errors = browser.new_page(viewport={"width": 1280, "height": 800}), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error.message))
        page.goto(file.as_uri())
        check_curves_comparison_and_hints(page)
        check_text_stays_text(page)
        check_narrow_and_dark(page)
        check_filters(page)
        check_keyboard(page)
        assert [url for url in requests if not url.startswith("data:")] == [file.as_uri()]
        assert not errors
        check_the_policy(page)


def check_curves_comparison_and_hints(page):
    assert page.locator("h2").all_inner_texts() == ["Curves", "Comparison", "Hints", "Rollouts"]
    page.wait_for_selector("polygon")
    assert page.locator("polyline").count() == page.locator("polygon").count() == 2
    verdicts = page.inner_text(".verdicts")
    assert "Best: lr=0.01" in verdicts and "more than the noise" in verdicts
    assert "with 95% intervals" in page.inner_text("#comparison")
    assert page.evaluate("[[1, 1], [0], [-2]].map(extent)") == [[0, 1], [0, 1], [-2, 0]]
    assert page.locator(".hint").count() == 1
    places = page.locator(".hint li").all_inner_texts()
    assert len(places) == 6 and places[0] == "trial 0 (lr=0.01, seed=1), iteration 1"


def check_text_stays_text(page):
    page.evaluate("document.querySelectorAll('.folds details').forEach(fold => fold.open = true)")
    page.wait_for_selector("[aria-label='Last values']")
    assert page.inner_text("h1") == "<img src=a>"
    texts = page.locator(".group[open] .text").all_text_contents()
    assert texts == [
        f"user: {SHOWN}",
        SHOWN,
        "Look",
        "",
        rf"{SHOWN}\ud800{'w' * 300}",
        SHOWN,
        SHOWN,
    ]
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [400]
    assert page.evaluate("[window.ran, document.scripts.length]") == [None, 3]
    assert "\u202e" not in page.text_content("main")
    assert "advantage +0.25" in page.inner_text(".group[open]")


def check_narrow_and_dark(page):
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) != light
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    cut_off = "each => each.filter(one => one.scrollWidth > one.clientWidth).length"
    assert page.locator(".text, .body, .facts, nav").evaluate_all(cut_off) == 0


def check_filters(page):
    def found(wanted):
        page.get_by_role("button", name="Clear filters").dispatch_event("click")
        for label, value in wanted.items():
            control = page.get_by_label(label, exact=True)
            is_typed = label == "Search" or label.startswith("Score")
            control.fill(value) if is_typed else control.select_option(label=value)
        return int(page.inner_text("#count").split()[0]), *page.locator(
            ".episode .text"
        ).all_text_contents()[:1]

    assert "all that was recorded: 26 episodes" in page.inner_text("#coverage")
    assert found({"Search": "aDA (1+"}) == (1, "Ada (1+1)")
    assert page.locator("mark").all_inner_texts() == ["Ada (1+"]
    assert found({"Search": "lima"}) == found({"Source": "maps"}) == (1, "Oslo")
    assert found({"Search": "lima", "Search in": "replies"}) == (0,)
    assert found({"Finish reason": "length"}) == (1, "Bo")
    assert found({"Score at least": "0.2", "Score at most": "0.25"}) == (1, "Bo")
    assert found({"Score at most": "0"}) == (1, "Oslo")
    assert found({"Split": "evaluation"}) == (1, "held out")
    assert found({"Iteration": "1", "Order": "lowest score"}) == (3, "Oslo")
    assert found({"Run": "trial 0 (lr=0.01, seed=1)"}) == (6, "Look")
    assert found({}) == (26, "Look")


def check_keyboard(page):
    unlabelled = "each => each.filter(control => !control.labels.length).length"
    assert page.locator("input, select").evaluate_all(unlabelled) == 0
    page.locator(".legend input").last.press("Space")
    assert page.locator(".leading polyline").count() == 1
    page.keyboard.press("Tab")
    page.keyboard.press("Home")
    assert page.inner_text(".tip").split() == [
        "iteration",
        "1",
        "0.2",
        "0.1",
        "to",
        "0.3",
        "lr=0.01",
    ]
    page.get_by_role("button", name="Show more groups").press("Enter")
    assert page.locator(".group").count() == 24
    page.keyboard.press("Enter")
    page.wait_for_selector(".group[open] >> text=filler")


def check_the_policy(page):
    """Were text ever taken for markup, it could neither run nor load a file beside the page."""
    refused = page.evaluate("""() => new Promise(done => {
        const refused = [];
        document.addEventListener("securitypolicyviolation", ({effectiveDirective}) => {
            if (refused.push(effectiveDirective) === 2) done(refused.sort());
        });
        setTimeout(done, 5000, refused);
        const markup = "<script>window.ran = 1</script><img src=a.png>";
        document.body.append(document.createRange().createContextualFragment(markup));
    })""")
    assert refused == ["img-src", "script-src-elem"] and page.evaluate("window.ran") is None
