// Data for the charts. A series is { times, ads, hasAllAds }, where `ads` maps the id of each of the
// most served ads to its { share, ctr } arrays, aligned with `times` (Unix milliseconds).

import { fetchJson } from "./api.js";

export const MAX_SERIES_ADS = 6;
const MAX_LIVE_SAMPLES = 180;
const SHARE_WINDOW_SAMPLES = 3;
const STORED_SERIES_TTL_MS = 60_000;

const storedSeriesCache = new Map();
let samples = [];
let lastSampledStats;

/** Appends the counts of `stats` to the live samples, which start over for another placement. */
export function recordSample(stats) {
  if (stats === lastSampledStats) return;
  if (stats.placement !== lastSampledStats?.placement) samples = [];
  const wasReset = stats.impressions < samples.at(-1)?.impressions;
  const countsByAd = new Map(stats.ads.map(({ ad_id, impressions, clicks }) => [ad_id, { impressions, clicks }]));
  const sample = { time: Date.now(), impressions: stats.impressions, countsByAd, wasReset };
  samples = [...samples.slice(1 - MAX_LIVE_SAMPLES), sample];
  lastSampledStats = stats;
}

export function buildLiveSeries(stats) {
  const getCounts = (sample, adId) => sample.countsByAd.get(adId) ?? { impressions: 0, clicks: 0 };
  // A window ends at one sample and does not extend back past a reset.
  const windows = samples.slice(1).map((_, index) => {
    const windowSamples = samples.slice(Math.max(index + 1 - SHARE_WINDOW_SAMPLES, 0), index + 2);
    return { start: windowSamples.findLast((sample) => sample.wasReset) ?? windowSamples[0], end: windowSamples.at(-1) };
  });
  const topAds = stats.ads.toSorted((left, right) => right.impressions - left.impressions).slice(0, MAX_SERIES_ADS);
  const ads = topAds.map(({ ad_id: adId }) => [adId, {
    share: windows.map(({ start, end }) =>
      (getCounts(end, adId).impressions - getCounts(start, adId).impressions) / (end.impressions - start.impressions)),
    ctr: windows.map(({ end }) => getCounts(end, adId).clicks / getCounts(end, adId).impressions),
  }]);
  return { times: windows.map(({ end }) => end.time), ads: new Map(ads), hasAllAds: stats.ads.length <= MAX_SERIES_ADS };
}

/** Returns the series by "hour" or "day" from the rollups, which a reset keeps. */
export function fetchStoredSeries({ placement, revision }, period) {
  const cacheKey = `${placement} ${revision}`;
  const cached = storedSeriesCache.get(period);
  if (cached?.cacheKey === cacheKey && Date.now() < cached.expiryTime) return cached.promise;
  const query = new URLSearchParams({ placement, by: period, max_ads: MAX_SERIES_ADS });
  const promise = fetchJson(`dashboard/history?${query}`).then((response) => parseStoredSeries(response, period));
  const entry = { cacheKey, promise, expiryTime: Date.now() + STORED_SERIES_TTL_MS };
  promise.catch(() => (entry.expiryTime = 0));
  storedSeriesCache.set(period, entry);
  return promise;
}

function parseStoredSeries({ times, total_impressions, ads, ad_count }, period) {
  // A day arrives as midnight UTC. Shifting it displays the same date in any browser time zone.
  const getOffsetMs = (time) => (period === "day" ? new Date(time * 1000).getTimezoneOffset() * 60_000 : 0);
  return {
    times: times.map((time) => time * 1000 + getOffsetMs(time)),
    ads: new Map(ads.map(({ ad_id, impressions, clicks }) => [ad_id, {
      share: impressions.map((count, index) => count / total_impressions[index]),
      ctr: clicks.map((count, index) => count / impressions[index]),
    }])),
    hasAllAds: ads.length === ad_count,
  };
}
