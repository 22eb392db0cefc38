// The content of the ad table's cells. An `ad` is its stats, with its `settings` attached.

import { createElement } from "./dom.js";
import { formatDecimal, formatIdentifier, formatPercent, formatRate } from "./format.js";

export const REASON_LABELS = {
  paused: "Paused",
  not_started: "Not started",
  ended: "Ended",
  schedule: "Outside its schedule",
  max_impressions: "Total cap reached",
  daily_impressions: "Daily cap reached",
  fallback: "Fallback, on standby",
  targeting: "Targeted at other visitors",
  needs_user: "Needs a user id for its frequency cap",
  frequency_cap: "Frequency cap reached",
  campaign_limit: "Limited by goal, budget or pacing",
};
// Every other numeric field of an ad's stats is a score from the policy's describe().
const STANDARD_FIELDS = new Set([
  "ad_id", "campaign", "impressions", "views", "clicks", "reward", "mean", "interval", "share", "recent_share",
  "conversions", "conversion_value", "paused", "reason", "targeted", "needs_user", "settings",
]);

export function createPreview({ ad_id, settings }, showsImage) {
  const { title, text, url, image, advertiser, value } = settings;
  const details = [title && ad_id, advertiser, value && `value ${value}`];
  return createElement("div", { className: "preview" },
    image && showsImage && createElement("img", { src: image, alt: "" }),
    createElement("div", {},
      createElement("strong", { title: url ?? "" }, title || ad_id),
      text && createElement("span", {}, text),
      createElement("small", {}, details.filter(Boolean).join(" · "))));
}

export function createStatus(ad, winner) {
  const { reason, settings } = ad;
  const servingLabel = getServingLabel(ad);
  const detail = {
    not_started: settings.starts_at,
    ended: settings.ends_at,
    schedule: settings.schedule?.join("; "),
  }[reason] ?? describeTargeting(settings.targeting);
  return [
    createElement("span", { className: servingLabel ? "badge" : "badge inactive" }, servingLabel ?? REASON_LABELS[reason] ?? reason),
    ad.ad_id === winner && createElement("span", { className: "badge positive" }, "Winner"),
    detail && createElement("small", { className: "clamped", title: detail }, detail),
  ];
}

/** Returns undefined for an ad that no request can get now. */
function getServingLabel({ reason, needs_user, recent_share, targeted }) {
  // `reason` describes a request that all other ads accept; real requests may differ.
  if (reason === "fallback" && recent_share) return "Serving as fallback";
  if (reason) return undefined;
  if (needs_user) return "Known users only";
  return targeted ? "Targeted" : "Serving";
}

export function describeTargeting(targeting) {
  const describeCondition = ([key, condition]) => `${key} ${condition.not ? "is not" : "is"} ${(condition.not ?? condition).join(", ")}`;
  return Object.entries(targeting ?? {}).map(describeCondition).join("; ");
}

/** `axisMax` is the rate at the right end of the bar. */
export function createInterval({ impressions, mean, interval: [low, high] }, axisMax) {
  if (!impressions) return "–";
  const bar = createElement("span", { className: "bar" });
  for (const [name, rate] of Object.entries({ low, mean, high })) {
    bar.style.setProperty(`--${name}`, `${Math.min(100 * rate / axisMax, 100).toFixed(1)}%`);
  }
  return createElement("div", { className: "interval" },
    formatRate(mean), bar, createElement("small", {}, `${formatRate(low)} – ${formatRate(high)}`));
}

export function formatShare(share) {
  if (share == null) return "–";
  return share > 0 && share < 0.0001 ? "<0.01%" : formatPercent(share);
}

/** The API encodes an infinite score as null. */
export function createPolicyScores(ad) {
  const isScore = ([name, value]) => !STANDARD_FIELDS.has(name) && (value === null || typeof value === "number");
  return Object.entries(ad).filter(isScore).map(([name, score]) => {
    const text = score === null ? "∞" : formatDecimal(Number(score.toFixed(6)));
    return createElement("small", {}, `${formatIdentifier(name)} ${text}`);
  });
}
