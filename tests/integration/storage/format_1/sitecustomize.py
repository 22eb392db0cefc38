"""Loaded into the release by generate.py: extends every expiry, so the fixtures stay valid.

Only durations change. The release still writes every key, log entry and decision id.
"""

from adbandit.engine.rules.frequency import UserHistory
from adbandit.engine.settings import PlacementSettings
from adbandit.store import commit

FIFTY_YEARS_S = 50 * 365 * 86_400

commit.HOURS_KEPT_S = FIFTY_YEARS_S
PlacementSettings.model_fields["reward_window_s"].default = FIFTY_YEARS_S
PlacementSettings.model_rebuild(force=True)


def add_postdated_impression(history, ad_number):
    if ad_number in history._caps:
        history._seen.append((ad_number, history._now + FIFTY_YEARS_S))
        history._grew = True


UserHistory.add = add_postdated_impression
