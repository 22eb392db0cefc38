"""Which slots the snippet requests, with which parameters, and how it follows DOM changes."""

from collections import Counter

import pytest
from playwright.sync_api import expect

from tests.support.servers import wait_until
from tests.support.snippet import (
    FALLBACK_TEXT,
    append_html,
    build_ads,
    build_script,
    build_slot,
    get_ad_titles,
    get_slot_texts,
)

CAPPED_AND_HOUSE_ADS = build_ads(
    "capped", frequency_cap={"impressions": 1, "per_s": 600}
) | build_ads("house", fallback=True)


def test_hidden_slot_is_requested_only_once_it_is_rendered(
    worker_pool, create_placement, page, open_page
):
    placement = create_placement(CAPPED_AND_HOUSE_ADS)
    slots = build_slot(placement, 'id="mobile" hidden') + build_slot(placement)
    open_page(slots, 'data-user="ann"')
    assert get_ad_titles(page) == ["capped"]
    assert worker_pool.get_counts(placement) == {"capped": 1, "house": 0}
    page.evaluate("mobile.hidden = false")
    expect(page.locator("#mobile .adbandit-title")).to_have_text("house")


@pytest.mark.parametrize("selector", [":empty", ":not([data-adbandit-state=filled])"])
def test_slot_that_is_hidden_until_filled_is_requested(create_placement, page, open_page, selector):
    style = f"<style>[data-adbandit]{selector} {{ display: none }}</style>"
    open_page(f'<div data-adbandit="{create_placement(build_ads("a"))}"></div>', head=style)
    expect(page.locator(".adbandit-title")).to_be_visible()


def test_slots_added_later_are_filled_once_each(worker_pool, create_placement, page, open_page):
    placement = create_placement(build_ads(*(f"ad{index}" for index in range(70))))
    second_script = build_script(worker_pool.urls[0], "")
    open_page(build_slot(placement) + second_script)
    append_html(page, build_slot(placement) * 60)
    page.evaluate("adbandit.fill(document.body.lastChild)")
    assert page.locator(".adbandit-ad").count() == 2
    page.evaluate("Promise.all([adbandit.fill(), adbandit.fill()])")
    assert Counter(get_ad_titles(page)) == Counter(worker_pool.get_counts(placement))
    assert worker_pool.get_stats(placement)["impressions"] == 61
    assert len(set(get_ad_titles(page))) == 61


def test_ad_is_not_repeated_within_a_placement(create_placement, page, open_page):
    first, second = (create_placement(build_ads("a"), segments=["sport"]) for _ in range(2))
    open_page(build_slot(first) + build_slot(first, 'data-segment="sport"'))
    append_html(page, build_slot(first) + build_slot(second))
    page.evaluate("adbandit.fill()")
    assert get_slot_texts(page) == ["Ad\na", FALLBACK_TEXT, FALLBACK_TEXT, "Ad\na"]

    page.evaluate("document.querySelector('[data-adbandit]').remove()")
    append_html(page, build_slot(first))
    page.evaluate("adbandit.fill()")
    assert get_slot_texts(page)[-1] == "Ad\na"


def test_user_segment_and_exclusions_are_sent(worker_pool, create_placement, page, open_page):
    ads = CAPPED_AND_HOUSE_ADS | build_ads("rival", "other-rival")
    placement = create_placement(ads, segments=["mobile", "sport"])
    titles = []
    for script_attributes, slot_attributes in [
        ("", ""),
        ('data-user="ann" data-segment="mobile"', ""),
        ('data-segment="mobile"', 'data-user="ann" data-segment="sport"'),
        ('data-segment="mobile"', 'data-user="bob"'),
    ]:
        slot = build_slot(placement, f'data-exclude="rival, other-rival" {slot_attributes}')
        open_page(slot, script_attributes)
        titles += get_ad_titles(page)
    assert titles == ["house", "capped", "house", "capped"]
    segments = worker_pool.get_stats(placement)["segments"]
    assert (segments["mobile"]["impressions"], segments["sport"]["impressions"]) == (2, 1)


def test_each_slot_uses_its_own_user(worker_pool, create_placement, page, open_page):
    placements = [create_placement(CAPPED_AND_HOUSE_ADS) for _ in range(3)]
    for placement in placements:
        worker_pool.choose_ad(placement, user="ann")
    attributes = ['data-user="ann"', 'data-user="bob"', ""]
    open_page("".join(map(build_slot, placements, attributes, strict=True)), 'data-user="eve"')
    assert get_ad_titles(page) == ["house", "capped", "capped"]


def test_reused_element_is_refilled_for_its_new_placement(
    worker_pool, create_placement, page, open_page
):
    first, second, empty = (create_placement(build_ads(*ids)) for ids in (["a"], ["b"], []))
    open_page(build_slot(first, 'id="slot"'))
    page.evaluate("placement => { slot.dataset.adbandit = placement }", second)
    expect(page.locator(".adbandit-title")).to_have_text("b")
    wait_until(lambda: worker_pool.get_counts(second, "views") == {"b": 1})
    page.evaluate("placement => { slot.dataset.adbandit = placement }", empty)
    expect(page.locator("#slot")).to_have_attribute("data-adbandit-state", "empty")
    assert get_slot_texts(page) == [FALLBACK_TEXT]
    assert worker_pool.get_counts(second) == {"b": 1}


def test_response_for_a_previous_placement_is_discarded(create_placement, page, open_page):
    first, second = create_placement(build_ads("a")), create_placement(build_ads("b"))
    open_page("")
    append_html(page, build_slot(first, 'id="slot"'))
    page.evaluate(
        """async (placement) => {
            rendered = [];
            addEventListener("adbandit:render", (event) => rendered.push(event.detail.ad_id));
            const firstFill = adbandit.fill();
            slot.dataset.adbandit = placement;
            await Promise.all([firstFill, adbandit.fill()]);
        }""",
        second,
    )
    assert get_ad_titles(page) == page.evaluate("rendered") == ["b"]


def test_slot_restored_from_saved_html_is_refilled_and_viewed(
    worker_pool, create_placement, page, open_page
):
    placement = create_placement(build_ads("a"))
    open_page(build_slot(placement))
    wait_until(lambda: worker_pool.get_counts(placement, "views") == {"a": 1})
    page.evaluate("document.body.innerHTML = document.body.innerHTML")
    wait_until(lambda: worker_pool.get_counts(placement, "views") == {"a": 2})
    assert (worker_pool.get_counts(placement), get_ad_titles(page)) == ({"a": 2}, ["a"])


def test_removed_slots_are_garbage_collected(create_placement, page, open_page):
    placement = create_placement(build_ads("a", "b"))
    unviewed_slots = build_slot(placement, 'style="margin-top: 2000px"') * 2
    open_page(f'<div id="list">{unviewed_slots}{build_slot(placement, "hidden")}</div>')
    page.evaluate(
        """() => {
            references = [...list.children].map((slot) => new WeakRef(slot));
            list.replaceChildren();
        }"""
    )

    def are_all_collected():
        page.request_gc()
        return page.evaluate("references.every((reference) => !reference.deref())")

    wait_until(are_all_collected)


def test_context_of_a_slot_overrides_the_script_key_by_key(create_placement, page, open_page):
    ads = {
        "python": {"targeting": {"topic": ["python"], "page-type": ["article"]}},
        "travel": {"targeting": {"topic": ["city trips"], "page-type": ["article"]}},
        "house": {"fallback": True},
    }
    ads = {ad_id: settings | {"title": ad_id} for ad_id, settings in ads.items()}
    slots = [
        build_slot(create_placement(ads), attributes)
        for attributes in ("", 'data-context-topic="City trips"', 'data-context-page-type="home"')
    ]
    open_page("".join(slots), 'data-context-topic="sql, python" data-context-page-type="article"')
    assert get_ad_titles(page) == ["python", "travel", "house"]
