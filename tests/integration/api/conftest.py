import pytest

AD_URL = "https://shop.example/"
GOOGLEBOT = "Mozilla/5.0 (compatible; Googlebot/2.1; +http://www.google.com/bot.html)"
LISTED_ORIGIN = "https://news.example"


@pytest.fixture
def placement(worker_pool):
    return worker_pool.create_placement({"a": {"url": AD_URL}}, origins=[LISTED_ORIGIN])


@pytest.fixture
def post_choose(worker_pool, browser_client, placement):
    """A function that posts to /choose for `placement`, without a key."""

    def send_request(headers, **fields):
        body = {"placement": placement, **fields}
        return browser_client.post(worker_pool.urls[0] + "/choose", json=body, headers=headers)

    return send_request
