"""Locators and user actions for the dashboard."""

from playwright.sync_api import expect

from tests.support.servers import ADMIN_KEY


def sign_in(page, url, placement="", key=ADMIN_KEY):
    page.goto(f"{url}/dashboard#{placement}")
    page.get_by_label("Key", exact=True).fill(key)
    page.keyboard.press("Enter")


def click_button(page, name):
    """Click a button of the open dialog, or else of the page."""
    scope = page.locator("dialog") if page.locator("dialog").is_visible() else page
    scope.get_by_role("button", name=name, exact=True).click()


def open_dialog(page, button_name):
    """Click the button, and return the dialog with all of its sections expanded."""
    click_button(page, button_name)
    dialog = page.locator("dialog")
    expect(dialog).to_be_visible()
    for summary in dialog.locator("summary").all():
        summary.click()
    return dialog


def fill_fields(page, values_by_name):
    for name, value in values_by_name.items():
        page.locator(f'dialog [name="{name}"]').fill(str(value))


def submit_dialog(page, button_name, **values_by_name):
    fill_fields(page, values_by_name)
    click_button(page, button_name)
    expect(page.locator("dialog")).to_be_hidden()


def get_form_error(page):
    return page.locator("dialog [role=alert]")


def get_row(page, ad_id):
    return page.locator(f'#ads tr[data-ad="{ad_id}"]')


def get_tile(page, title):
    return page.locator("#tiles div", has=page.get_by_text(title, exact=True))


def get_tile_value(page, title):
    return get_tile(page, title).locator("dd").first


def read_chart(page, canvas_id):
    """Return the plotted y values by ad id."""
    return page.evaluate(
        """id => Object.fromEntries(window.Chart?.getChart(id)?.data.datasets
            .map(({ label, data }) => [label, data.map((point) => point.y)]) ?? [])""",
        canvas_id,
    )
