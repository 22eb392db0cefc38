"""A `Placement` built in memory, for tests of selection and planning that need no Redis."""

import asyncio

import numpy as np

from adbandit.catalog.editor import PlacementEditor
from adbandit.domain.requests import ChooseRequest
from adbandit.serving.jobs import ChooseJob
from adbandit.serving.placement import Placement
from adbandit.serving.planner import BatchPlan
from adbandit.storage.placements import CounterUpdate, Snapshot
from adbandit.storage.schema import CounterColumn

NOW = 1_800_000_000.0  # Friday 2027-01-15, 08:00 UTC


def build_placement(ads, counters=None, **settings):
    """`counters` maps an ad id to its counters by lower-case column name."""
    empty = CounterUpdate("v", 0, 0, 0, 0, [], True, "", None)
    editor = PlacementEditor("p", Snapshot("", None, [], empty, {}))
    editor.apply_patch({"policy": "uniform", "ads": ads} | settings)
    edit = editor.build_edit()
    rows = [
        [({"ad": editor.ads[ad_id].number} | values).get(c.name.lower(), 0) for c in CounterColumn]
        for ad_id, values in (counters or {}).items()
    ]
    update = empty._replace(rows=rows, served=sum(row[CounterColumn.SERVED] for row in rows))
    records = [record.encode() for record in edit.ads.values()]
    snapshot = Snapshot("config", edit.record.encode(), records, update, {})
    return Placement.from_snapshot(None, "p", snapshot, np.random.default_rng(1))


def build_job(slot_count=1, origin=None, **fields):
    return ChooseJob(origin, [ChooseRequest(placement="p", **fields)] * slot_count)


def plan_batch(placement, jobs, now=NOW, users=None, requires_latest_counters=False):
    return BatchPlan(placement, jobs, now, b"writer", 100, users or {}, requires_latest_counters)


def select_ad_ids(placement, jobs, **options):
    """Return, for each job, the ad id or None in each of its slots."""
    plan_batch(placement, jobs, **options)
    ad_ids = placement.config.ad_ids
    return [[None if column is None else ad_ids[column] for column in job.columns] for job in jobs]


def attach_futures(jobs):
    for job in jobs:
        job.result = asyncio.get_running_loop().create_future()
    return jobs
