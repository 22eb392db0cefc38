// The features card: how much each context feature matters, and which ad leads for each value.

import { getAdColor } from "./charts.js";
import { createElement, getElement, setContent, setVisible } from "./dom.js";
import { formatPercent, formatRate } from "./format.js";

const MIN_RELEVANT_GAIN = 0.01;

export function renderFeatures({ stats, settings }) {
  const features = stats.features.toSorted((left, right) => right.gain - left.gain);
  setVisible("features", settings.features.length);
  setContent(getElement("features-note"), features.length
    ? "Model estimates. The gain compares choosing by that feature alone with serving one ad to everyone."
    : `Policy ${stats.policy.name} reports nothing about ${settings.features.join(", ")}. The policies auto and linucb learn from features.`);
  setContent(getElement("feature-list"), ...features.map(createFeature));
}

function createFeature({ feature, gain, values }) {
  const gainBadge = gain >= MIN_RELEVANT_GAIN
    ? createElement("span", { className: "badge positive" }, `+${formatPercent(gain)} gain`)
    : createElement("span", { className: "badge inactive" }, "No gain");
  const headers = ["Value", "Traffic", "Leading ad", "CTR"].map((title) => createElement("th", { scope: "col" }, title));
  const details = values.length
    ? createElement("table", {}, createElement("tr", {}, ...headers), ...values.map(createValueRow))
    : createElement("p", { className: "hint" }, "No values yet.");
  return createElement("section", { ariaLabel: feature }, createElement("h3", {}, feature, gainBadge), details);
}

function createValueRow({ value, share, ad_id, estimate }) {
  const leader = createElement("span", { className: "ad-label" }, ad_id);
  leader.dataset.ad = ad_id;
  leader.style.setProperty("--ad-color", getAdColor(ad_id));
  const cells = [value, formatPercent(share), ad_id ? leader : "–", estimate === null ? "–" : formatRate(estimate)];
  return createElement("tr", {}, ...cells.map((content) => createElement("td", {}, content)));
}
