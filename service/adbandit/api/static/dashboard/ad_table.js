// The table of ads: search, sorting and paging. Rows are reused, which preserves keyboard focus.

import { createInterval, createPolicyScores, createPreview, createStatus, formatShare } from "./ad_cells.js";
import { getAdColor } from "./charts.js";
import { createElement, getElement, setContent, setVisible } from "./dom.js";
import { formatInteger } from "./format.js";
import { getSelectedStats } from "./summary.js";

const PAGE_SIZE = 20;
const MIN_ADS_FOR_SEARCH = 8;
const DOUBLE_CLICK_INTERVAL_MS = 700;

const table = getElement("ads");
const [tableBody] = table.tBodies;
let state, runAction;
let pageIndex = 0;
let renderedPlacementId, renderedSegment;

export function renderAdTable(newState, actionRunner) {
  [state, runAction] = [newState, actionRunner];
  const segment = getElement("segment").value;
  if (state.placementId !== renderedPlacementId) {
    pageIndex = 0;
    getElement("find-ad").value = "";
    tableBody.replaceChildren();
  }
  // A row that moved under the pointer would receive a click meant for another ad.
  const isInUse = tableBody.matches(":hover, :focus-within, :has([aria-disabled])");
  renderRows({ keepsOrder: isInUse && segment === renderedSegment });
  [renderedPlacementId, renderedSegment] = [state.placementId, segment];
}

function renderRows({ keepsOrder }) {
  const { stats, settings } = state;
  const { ads: selectedAds, winner } = getSelectedStats(stats);
  const allAds = selectedAds.map((ad, index) => ({ ...stats.ads[index], ...ad, settings: settings.ads[ad.ad_id] ?? {} }));
  const matchingAds = searchAndSort(allAds);
  pageIndex = Math.max(Math.min(pageIndex, Math.ceil(matchingAds.length / PAGE_SIZE) - 1), 0);

  const rowsByAd = new Map([...tableBody.rows].map((row) => [row.dataset.ad, row]));
  const keptAds = keepsOrder ? [...rowsByAd.keys()].flatMap((adId) => matchingAds.find((ad) => ad.ad_id === adId) ?? []) : [];
  const sortedPage = matchingAds.slice(pageIndex * PAGE_SIZE, (pageIndex + 1) * PAGE_SIZE);
  const pageAds = [...new Set([...keptAds, ...sortedPage])].slice(0, sortedPage.length);

  // The bars share one axis, which the wide interval of a rarely served ad must not stretch.
  const axisMax = Math.max(...pageAds.map((ad) => Math.min(ad.interval[1], 2 * ad.mean) * 1.05), 0.001);
  const rows = pageAds.map((ad) => updateRow(rowsByAd.get(ad.ad_id) ?? createRow(ad), ad, winner, axisMax));
  if (rows.length !== tableBody.rows.length || rows.some((row, index) => row !== tableBody.rows[index])) {
    const focusedElement = tableBody.querySelector(":focus");
    tableBody.replaceChildren(...rows);
    focusedElement?.focus();
  }
  table.classList.toggle("no-scores", !tableBody.querySelector(".scores small"));
  setVisible("find-ad", getElement("find-ad").value || allAds.length >= MIN_ADS_FOR_SEARCH);
  setVisible("load-images-label", allAds.some((ad) => ad.settings.image));
  renderPagination(pageAds.length, matchingAds.length);
}

function searchAndSort(ads) {
  const query = getElement("find-ad").value.toLowerCase();
  const sortKey = getElement("sort").value;
  const compareIds = (left, right) => left.ad_id.localeCompare(right.ad_id, "en", { numeric: true });
  return ads
    .filter(({ ad_id, settings }) => [ad_id, settings.title, settings.advertiser].join(" ").toLowerCase().includes(query))
    .sort((left, right) => (sortKey !== "ad_id" && right[sortKey] - left[sortKey]) || compareIds(left, right));
}

function createRow({ ad_id: adId, campaign }) {
  const cells = [...table.tHead.rows[0].cells].map(({ className, textContent }) => {
    const cell = createElement("td", { className });
    cell.dataset.title = textContent; // Narrow screens show it in place of the header.
    return cell;
  });
  const editLabel = state.session.can_manage ? "Edit" : "View";
  const editButton = createElement("button", { ariaLabel: `${editLabel} ${adId}`, onclick: () => runAction("editAd", adId) }, editLabel);
  // A campaign's ad is edited and paused in its campaign.
  const editControl = campaign ? createElement("a", { href: `#/campaign?id=${campaign}` }, "Campaign") : editButton;
  cells.at(-1).append(createElement("button", { className: "admin-only", hidden: Boolean(campaign) }), editControl);
  const row = createElement("tr", {}, ...cells);
  row.dataset.ad = adId;
  return row;
}

function updateRow(row, ad, winner, axisMax) {
  const contentByColumn = {
    creative: [createPreview(ad, getElement("load-images").checked)],
    status: createStatus(ad, winner),
    impressions: [formatInteger(ad.impressions)],
    clicks: [formatInteger(ad.clicks)],
    ctr: [createInterval(ad, axisMax)],
    share: [formatShare(ad.recent_share)],
    scores: createPolicyScores(ad),
  };
  for (const [column, content] of Object.entries(contentByColumn)) setContent(row.querySelector(`td.${column}`), ...content);
  const pauseButton = row.querySelector("button");
  const label = ad.paused ? "Resume" : "Pause";
  setContent(pauseButton, label);
  pauseButton.ariaLabel = `${label} ${ad.ad_id}`;
  pauseButton.onclick = (event) => togglePause(event, ad);
  row.style.setProperty("--ad-color", getAdColor(ad.ad_id));
  return row;
}

/** Ignores the second click of a double click, which would undo the first. */
async function togglePause({ currentTarget: button, detail: clickCount }, ad) {
  if (button.ariaDisabled || clickCount > 1) return;
  button.ariaDisabled = true; // The `disabled` property would drop the focus.
  const cooldown = new Promise((resolve) => setTimeout(resolve, DOUBLE_CLICK_INTERVAL_MS));
  await Promise.all([runAction("setAdPaused", ad.ad_id, !ad.paused), cooldown]);
  button.ariaDisabled = null;
}

function renderPagination(rowCount, matchCount) {
  const hasPages = matchCount > PAGE_SIZE;
  const offset = pageIndex * PAGE_SIZE;
  const range = `${formatInteger(offset + 1)}–${formatInteger(offset + rowCount)} of ${formatInteger(matchCount)}`;
  setContent(getElement("page-range"), matchCount ? hasPages && range : "No ad matches.");
  setVisible("previous-page", hasPages);
  setVisible("next-page", hasPages);
  getElement("previous-page").disabled = pageIndex === 0;
  getElement("next-page").disabled = offset + PAGE_SIZE >= matchCount;
}

function showPage(index) {
  pageIndex = index;
  renderRows({ keepsOrder: false });
}

getElement("find-ad").addEventListener("input", () => showPage(0));
getElement("sort").addEventListener("change", () => showPage(0));
getElement("load-images").addEventListener("change", () => showPage(pageIndex));
getElement("previous-page").addEventListener("click", () => showPage(pageIndex - 1));
getElement("next-page").addEventListener("click", () => showPage(pageIndex + 1));
