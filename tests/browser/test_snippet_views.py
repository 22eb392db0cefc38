"""When the snippet reports a view."""

import pytest

from tests.support.servers import wait_until
from tests.support.snippet import FALLBACK_TEXT, build_ads, build_slot, get_slot_texts

SET_TAB_HIDDEN = """(value) => {
    Object.defineProperty(document, "hidden", { value, configurable: true });
    document.dispatchEvent(new Event("visibilitychange"));
}"""
# Intersection observers are notified in creation order, so the snippet's run before this one.
SCROLL_AND_WAIT_FOR_OBSERVERS = """(top) => new Promise((resolve) => {
    scrollTo(0, top);
    new IntersectionObserver(() => resolve()).observe(document.body);
})"""


def build_render_hook(statements):
    """Return a listener that takes over rendering. Its errors do not fail the test."""
    return f"""<script>
        addEventListener("error", (event) => event.preventDefault());
        addEventListener("unhandledrejection", (event) => event.preventDefault());
        addEventListener("adbandit:render", (event) => {{
            if (event.target.id !== "subject") return;
            event.preventDefault();
            {statements}
        }});
    </script>"""


@pytest.fixture
def open_with_control_slot(worker_pool, create_placement, open_page):
    """Open a page, and return its placement after a visible control ad has been viewed."""

    def open_and_wait(template, head=""):
        placement, control = create_placement(build_ads("a")), create_placement(build_ads("b"))
        subject = template.format(build_slot(placement, 'id="subject"'))
        open_page(subject + build_slot(control), head=head)
        wait_until(lambda: worker_pool.get_counts(control, "views") == {"b": 1})
        return placement

    return open_and_wait


def test_view_needs_half_the_ad_for_one_second_and_counts_once(
    worker_pool, create_placement, page, open_page
):
    placement = create_placement(build_ads("a"))
    page.clock.install(time=0)
    slot = build_slot(placement, 'style="position: absolute; top: 2000px; height: 900px"')
    open_page(slot, head="<style>.adbandit-ad { height: 200px }</style>")
    page.clock.pause_at(3600)
    page.evaluate("viewCount = 0; addEventListener('adbandit:view', () => viewCount++)")

    def expose_ad(visible_pixels, duration_ms):
        page.evaluate(SCROLL_AND_WAIT_FOR_OBSERVERS, 2000 - 800 + visible_pixels)
        page.clock.run_for(duration_ms)
        return page.evaluate("viewCount")

    assert expose_ad(-500, 5000) == 0
    assert expose_ad(90, 5000) == 0
    assert [expose_ad(110, 900), expose_ad(-500, 900), expose_ad(110, 900)] == [0, 0, 0]
    page.evaluate(SET_TAB_HIDDEN, True)
    assert expose_ad(110, 5000) == 0
    page.evaluate(SET_TAB_HIDDEN, False)
    assert worker_pool.get_counts(placement, "views") == {"a": 0}
    assert [expose_ad(110, 900), expose_ad(110, 200)] == [0, 1]
    assert [expose_ad(-500, 2000), expose_ad(200, 2000)] == [1, 1]
    wait_until(lambda: worker_pool.get_counts(placement, "views") == {"a": 1})


@pytest.mark.parametrize("style", ["visibility: hidden", "opacity: 0"])
def test_invisible_ad_is_viewed_only_after_it_becomes_visible(
    worker_pool, page, open_with_control_slot, style
):
    placement = open_with_control_slot(f'<div id="wrapper" style="{style}">{{}}</div>')
    assert worker_pool.get_counts(placement, "views") == {"a": 0}
    page.evaluate("wrapper.style = ''")
    wait_until(lambda: worker_pool.get_counts(placement, "views") == {"a": 1})


@pytest.mark.parametrize("hook", ["", build_render_hook("subject.innerHTML = '<p>Ad</p>'")])
@pytest.mark.parametrize(
    "css",
    ["#subject { display: contents }", "#subject > * { height: 3000px; width: 160px }"],
    ids=["display contents", "taller than the viewport"],
)
def test_ad_with_unusual_layout_is_viewed(worker_pool, create_placement, open_page, css, hook):
    placement = create_placement(build_ads("a"))
    open_page(build_slot(placement, 'id="subject"'), head=f"<style>{css}</style>{hook}")
    wait_until(lambda: worker_pool.get_counts(placement, "views") == {"a": 1})


def test_default_rendering_replaces_a_hook_that_throws(worker_pool, page, open_with_control_slot):
    placement = open_with_control_slot("{}", build_render_hook("throw new Error('bug')"))
    assert get_slot_texts(page)[0] == "Ad\na"
    wait_until(lambda: worker_pool.get_counts(placement, "views") == {"a": 1})


def test_asynchronous_hook_is_viewed_only_after_it_renders(
    worker_pool, page, open_with_control_slot
):
    placement = open_with_control_slot("{}", build_render_hook("Promise.reject(new Error('bug'))"))
    assert get_slot_texts(page)[0] == FALLBACK_TEXT
    assert worker_pool.get_counts(placement, "views") == {"a": 0}
    page.evaluate("subject.textContent = 'Sponsored'")
    wait_until(lambda: worker_pool.get_counts(placement, "views") == {"a": 1})


def test_reattached_slot_keeps_its_ad_and_is_viewed(worker_pool, create_placement, page, open_page):
    placement = create_placement(build_ads("a"))
    open_page(build_slot(placement, 'id="subject" style="margin-top: 2000px"'))
    page.evaluate("(detached = subject).remove()")
    page.evaluate("detached.style = ''; document.body.append(detached)")
    wait_until(lambda: worker_pool.get_counts(placement, "views") == {"a": 1})
    assert worker_pool.get_counts(placement) == {"a": 1}
