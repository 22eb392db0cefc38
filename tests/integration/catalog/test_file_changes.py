"""A restart with `--ads` applies only what changed in the file."""

import tomllib

import pytest

from adbandit.catalog.apply import AdsFileApplier, apply_ads_file
from adbandit.errors import NotFoundError
from adbandit.storage.backup.create import create_backup
from adbandit.storage.backup.file_format import validate_backup
from adbandit.storage.backup.restore import restore_backup
from tests.support.engine import open_engine
from tests.support.servers import ServerProcess

pytestmark = pytest.mark.anyio
ADS_FILE = """
[placements.p]
timezone = "Asia/Tokyo"
[placements.p.ads]
a = { title = "A", text = "Text", ends_at = 2090-01-01 }
capped = { max_impressions = 2 }
"""


async def apply_at_startup(engine, text=ADS_FILE, file_name="ads.toml"):
    ads_file = tomllib.loads(text)["placements"]
    return await apply_ads_file(engine.client, ads_file, file_name, only_changes=True)


@pytest.fixture
async def engine(redis_server):
    async with open_engine(redis_server.url) as engine:
        await apply_at_startup(engine)
        yield engine


def test_restart_prints_the_changes_and_does_not_recreate_a_deleted_ad(
    redis_server, tmp_path, capfd
):
    path = tmp_path / "ads.toml"
    path.write_text(ADS_FILE)
    with ServerProcess("--redis", redis_server.url, "--ads", path) as server:
        assert "+ ad p/capped\n" in server.startup_output
        server.http.delete("/placements/p/ads/capped").raise_for_status()
    path.write_text(ADS_FILE.replace('"A"', '"B"'))
    with ServerProcess("--redis", redis_server.url, "--ads", path) as server:
        assert server.startup_output.startswith(
            f'~ ad p/a\n    title: "A" -> "B"\n{path}: 1 change applied to {redis_server.url}\n'
        )
        assert list(server.http.get("/placements/p").json()["ads"]) == ["a"]
    assert 'ad "capped" is in the ads file but has been deleted' in capfd.readouterr().err


@pytest.mark.parametrize("file_name", ["ads.toml", "renamed.toml"])
async def test_unchanged_file_keeps_api_edits(engine, file_name):
    patch = {"timezone": "Europe/Paris", "ads": {"a": {"title": "Edited"}}}
    await engine.catalog.set_placement("p", patch, False)
    await engine.catalog.delete_ad("p", "capped", purge=True)
    expected = await engine.catalog.get_placement("p")
    for _ in range(2):
        assert not (await apply_at_startup(engine, file_name=file_name)).changes
    assert await engine.catalog.get_placement("p") == expected


async def test_only_changed_added_and_removed_fields_are_applied(engine):
    await engine.catalog.set_ad("p", "a", {"title": "Edited", "ends_at": None}, False)
    await engine.catalog.set_ad("p", "capped", {"max_impressions": 7}, False)
    text = ADS_FILE.replace('text = "Text"', "value = 3").replace("= 2 }", "= 9 }") + "new = {}"
    preview = await apply_at_startup(engine, text)
    assert {change.ad_id: change.fields for _, change in preview.changes} == {
        "a": {"text": ("Text", None), "value": (None, 3)},
        "capped": {"max_impressions": (7, 9)},
        "new": {},
    }


async def test_another_file_removes_no_setting_and_is_not_reverted(engine):
    await apply_at_startup(engine, '[placements.p.ads.a]\ntitle = "Other"', "other.toml")
    assert not (await apply_at_startup(engine)).changes
    placement = await engine.catalog.get_placement("p")
    ad = placement.ads["a"]
    assert (placement.timezone, ad.title, ad.text) == ("Asia/Tokyo", "Other", "Text")


async def test_restart_does_not_repeat_a_change_that_apply_has_made(engine):
    text = ADS_FILE.replace('"A"', '"B"')
    await apply_ads_file(engine.client, tomllib.loads(text)["placements"], "ads.toml")
    await engine.catalog.set_ad("p", "a", {"title": "Edited"}, False)
    assert not (await apply_at_startup(engine, text)).changes


async def test_listing_a_pruned_ad_again_resumes_it(engine):
    applier = AdsFileApplier(engine.client, {"p": {}}, "ads.toml", prune=True)
    await applier.preview_changes()
    await applier.save_changes()
    assert (await engine.catalog.get_ad("p", "a")).paused
    await apply_at_startup(engine)
    assert not (await engine.catalog.get_ad("p", "a")).paused


@pytest.mark.parametrize("purge", [False, True])
async def test_deleted_placement_stays_deleted_even_after_a_restore(engine, tmp_path, purge):
    await engine.catalog.set_placement("other", {}, True)
    await engine.catalog.delete_placement("p", purge)
    path = tmp_path / "backup"
    await create_backup(engine.client, path)
    await restore_backup(engine.client, path, validate_backup(path), force=True)
    [warning] = (await apply_at_startup(engine)).warnings
    assert "has been deleted" in warning
    with pytest.raises(NotFoundError):
        await engine.catalog.get_placement("p")
