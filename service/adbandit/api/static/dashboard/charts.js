// The charts of each ad's impression share and CTR over time, drawn by Chart.js.

import { createElement, getElement, setContent, setVisible } from "./dom.js";
import { formatPercent } from "./format.js";
import { buildLiveSeries, fetchStoredSeries, recordSample } from "./time_series.js";

const PALETTE = ["#3b6fe0", "#e8833a", "#1f9e89", "#c65298", "#8366d6", "#c2a31c"];
const MIN_AGE_FOR_HOURLY_RANGE_S = 3 * 3600;
const TOOLTIP_FORMATS = { live: "HH:mm:ss", hour: "MMM d, HH:mm", day: "MMM d, yyyy" };
const TICK_FORMATS = { second: "HH:mm:ss", minute: "HH:mm", hour: "EEE HH:mm" };

let colorsByAd = new Map();
let previousStats;
let latestRenderId = 0;

export const getAdColor = (adId) => colorsByAd.get(adId) ?? "var(--faint)";

export async function renderCharts({ stats, hasHistory }) {
  const renderId = ++latestRenderId;
  selectDefaultRange(stats, hasHistory);
  previousStats = stats;
  recordSample(stats);
  setVisible("charts", hasHistory);
  const range = getElement("range").value;
  // After a failed request the next refresh tries again.
  const series = range === "live" ? buildLiveSeries(stats) : await fetchStoredSeries(stats, range).catch(() => null);
  if (!series || renderId !== latestRenderId) return;
  assignColors([...series.ads.keys()]);
  if (hasHistory) drawSeries(series, range);
}

/** Selects a range when a placement is opened, and when a reset leaves only the stored history. */
function selectDefaultRange(stats, hasHistory) {
  const rangeSelect = getElement("range");
  const hasOnlyHistory = hasHistory && !stats.impressions;
  if (stats.placement !== previousStats?.placement) {
    const ageS = Date.now() / 1000 - (stats.log.since ?? Infinity);
    rangeSelect.value = hasOnlyHistory || ageS > MIN_AGE_FOR_HOURLY_RANGE_S ? "hour" : "live";
    colorsByAd = new Map();
    getElement("charts").classList.add("no-data");
    setContent(getElement("legend"));
  } else if (hasOnlyHistory && previousStats.impressions && rangeSelect.value === "live") {
    rangeSelect.value = "hour";
  }
}

/** An ad keeps its color for as long as it is in the charts. */
function assignColors(adIds) {
  colorsByAd = new Map([...colorsByAd].filter(([adId]) => adIds.includes(adId)));
  const unusedColors = PALETTE.filter((color) => ![...colorsByAd.values()].includes(color));
  for (const adId of adIds) if (!colorsByAd.has(adId)) colorsByAd.set(adId, unusedColors.shift());
  // A stored series arrives after the rest of the page has been rendered.
  for (const element of document.querySelectorAll("[data-ad]")) {
    element.style.setProperty("--ad-color", getAdColor(element.dataset.ad));
  }
}

function drawSeries({ times, ads, hasAllAds }, range) {
  const buildDatasets = (metric) => [...colorsByAd].map(([adId, color]) => ({
    label: adId,
    borderColor: color,
    backgroundColor: `${color}cc`,
    pointRadius: times.length < 3 ? 3 : 0,
    data: ads.get(adId)[metric].map((value, index) => ({ x: times[index], y: Number.isFinite(value) ? value : null })),
  }));
  setContent(getElement("legend"), ...[...colorsByAd].map(([adId, color]) => {
    const item = createElement("li", { className: "ad-label" }, adId);
    item.style.setProperty("--ad-color", color);
    return item;
  }));
  setContent(getElement("share-caption"), "Share of impressions", !hasAllAds && `, for the ${ads.size} most served ads`);
  setContent(getElement("ctr-caption"), range === "live" ? "Cumulative CTR" : `CTR by ${range}`);
  getElement("charts").classList.toggle("no-data", ![...ads.values()].some(({ share }) => share.some(Number.isFinite)));
  drawChart("share-chart", buildDatasets("share"), range, { stacked: true, max: hasAllAds ? 1 : undefined });
  drawChart("ctr-chart", buildDatasets("ctr"), range, { suggestedMax: 0.001 });
}

/** `canvas` is an element or its id. */
export function drawChart(canvas, datasets, range, yAxis, formatValue = formatPercent) {
  if (!window.Chart) return; // The rest of the page works if the library fails to load.
  const style = getComputedStyle(document.body);
  Chart.defaults.color = style.getPropertyValue("--muted");
  Chart.defaults.font.family = style.fontFamily;
  const chart = Chart.getChart(canvas) ?? new Chart(canvas, { type: "line" });
  const lineStyle = yAxis.stacked ? { fill: "stack", borderWidth: 0 } : { borderWidth: 2 };
  chart.data.datasets = datasets.map((dataset) => ({ ...dataset, ...lineStyle }));
  chart.options = {
    animation: false,
    maintainAspectRatio: false,
    interaction: { mode: "index", intersect: false },
    plugins: {
      legend: { display: false },
      tooltip: { callbacks: { label: ({ dataset, parsed }) => ` ${dataset.label}: ${formatValue(parsed.y)}` } },
    },
    scales: {
      x: {
        type: "time",
        time: { minUnit: range === "live" ? "second" : range, tooltipFormat: TOOLTIP_FORMATS[range], displayFormats: TICK_FORMATS },
        ticks: { maxRotation: 0, maxTicksLimit: 6, autoSkipPadding: 16 },
        grid: { display: false },
      },
      y: {
        ...yAxis,
        min: 0,
        ticks: { maxTicksLimit: 6, callback: (value) => formatValue(value) },
        grid: { color: style.getPropertyValue("--border") },
        border: { display: false },
      },
    },
  };
  chart.update();
}
