"""The part of a campaign that is copied to its ads in each placement."""

from pydantic import BaseModel, ConfigDict

MICROS = 1_000_000  # per unit of currency


class CampaignTerms(BaseModel):
    model_config = ConfigDict(frozen=True)

    id: str
    revision: int  # increases with every edit of the campaign
    advertiser: str | None = None
    category: str | None = None  # in lower case
    cpm_micros: int | None = None
    cpc_micros: int | None = None
    is_limited: bool = False  # by impressions, clicks or a budget
    is_paced: bool = False
    timezone: str = "UTC"  # of the schedule
    conversion_window_s: float | None = None

    @property
    def owner(self) -> str:
        """Campaigns of one category compete unless they have the same owner."""
        return f"advertiser:{self.advertiser}" if self.advertiser else self.id
