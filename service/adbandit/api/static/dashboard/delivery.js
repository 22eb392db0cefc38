// A campaign's delivery as tiles, a chart and table columns, for the operator and the advertiser.

import { drawChart } from "./charts.js";
import { createBadge, createCard, createTile } from "./components.js";
import { createElement, setContent } from "./dom.js";
import { formatInteger, formatMoney, formatRate } from "./format.js";

// The label and badge class of each status, in sort order.
export const STATUSES = {
  at_risk: ["At risk", "negative"],
  on_schedule: ["On schedule", "positive"],
  active: ["Active"],
  scheduled: ["Scheduled"],
  paused: ["Paused", "inactive"],
  completed: ["Completed", "positive"],
  ended: ["Ended", "inactive"],
};
export const COUNT_COLUMNS = {
  Impressions: ({ impressions }) => formatInteger(impressions),
  Clicks: ({ clicks }) => formatInteger(clicks),
  CTR: ({ impressions, clicks }) => (impressions ? formatRate(clicks / impressions) : "–"),
  Conversions: ({ conversions }) => formatInteger(conversions),
};
export const DELIVERY_COLUMNS = {
  Status: createStatusBadge,
  Delivery: createProgress,
  ...COUNT_COLUMNS,
  Spend: ({ spend }) => formatMoney(spend),
};

const getUnitFormatter = ({ unit }) => (unit === "spend" ? formatMoney : formatInteger);

export function sortByStatus(campaigns) {
  const statuses = Object.keys(STATUSES);
  return campaigns.toSorted((left, right) => statuses.indexOf(left.status) - statuses.indexOf(right.status));
}

export function createStatusBadge({ status }) {
  return createBadge(...STATUSES[status]);
}

function createProgress(stats) {
  const { unit, goal, delivered } = stats;
  if (!unit) return createElement("small", {}, "No goal");
  const formatAmount = getUnitFormatter(stats);
  return [
    createElement("progress", { max: goal, value: delivered, ariaLabel: "Delivery" }),
    createElement("small", {}, `${formatAmount(delivered)} of ${formatAmount(goal)} ${unit === "spend" ? "spent" : unit}`),
  ];
}

export function createCampaignTiles({ impressions, views, clicks, conversions, spend, budget }) {
  return [
    createTile("Impressions", formatInteger(impressions), `${formatInteger(views)} viewed`),
    createTile("Clicks", formatInteger(clicks), impressions ? `${formatRate(clicks / impressions)} CTR` : "none yet"),
    createTile("Conversions", formatInteger(conversions), clicks ? `${formatRate(conversions / clicks)} of clicks` : "none yet"),
    createTile("Spend", formatMoney(spend), budget ? `of a budget of ${formatMoney(budget)}` : "before credits"),
  ];
}

/** Returns { element, render }. `render` takes a campaign's stats, once `element` is in the document. */
export function createDeliveryChart() {
  const canvas = createElement("canvas", { role: "img", ariaLabel: "Cumulative delivery against the plan" });
  const caption = createElement("figcaption");

  function render(stats) {
    const { unit, goal, delivered, expected, projected, daily, timezone } = stats;
    const formatAmount = getUnitFormatter(stats);
    const amounts = Object.entries({ delivered, "expected by now": expected, "projected at the end": projected, goal });
    const descriptions = amounts.filter(([, amount]) => amount != null).map(([label, amount]) => `${formatAmount(amount)} ${label}`);
    setContent(caption, [`Cumulative ${unit ?? "impressions"}; the plan is dashed`, ...descriptions].join(" · "));
    // The axis shows the campaign's wall clock, so its times are parsed as local times.
    const now = Date.parse(new Date().toLocaleString("sv", { timeZone: timezone }).replace(" ", "T"));
    drawChart(canvas, [
      { label: "Delivered", data: accumulateDays(daily, "delivered", now), borderColor: "#3b6fe0", backgroundColor: "#3b6fe0" },
      { label: "Plan", data: accumulateDays(daily, "planned"), borderColor: "#8a93a5", borderDash: [6, 4], pointRadius: 0 },
    ], "day", {}, formatAmount);
  }

  const figure = createElement("figure", {}, createElement("div", {}, canvas), caption);
  return { element: createCard("Delivery against plan", [], figure), render };
}

/** Returns the running total of `name`: zero at the start, then a point at the end of each day or at `maxTime`. */
function accumulateDays(daily, name, maxTime = Infinity) {
  const days = daily.filter((day) => day[name] !== null);
  let total = 0;
  const points = days.map((day) => ({ x: Math.min(Date.parse(`${day.date}T23:59:59`), maxTime), y: (total += day[name]) }));
  return days.length ? [{ x: Date.parse(`${days[0].date}T00:00`), y: 0 }, ...points] : [];
}
