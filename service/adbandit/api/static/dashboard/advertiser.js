// Entry point of the advertiser's page. The URL fragment is a report key.

import { fetchJson, sendRequest, setLinkKey } from "./api.js";
import { createEmptyMessage, createTable } from "./components.js";
import { createCampaignTiles, createDeliveryChart, DELIVERY_COLUMNS, sortByStatus } from "./delivery.js";
import { getElement, saveFile, setContent, setVisible } from "./dom.js";
import { formatTime } from "./format.js";

const SUMMED_FIELDS = ["impressions", "views", "clicks", "conversions", "spend"];
// Ids, statuses and numbers need neither quoting nor formula escaping.
const CSV_FIELDS = ["campaign", "status", "unit", "goal", ...SUMMED_FIELDS];

const chart = createDeliveryChart();
let campaigns = [];

async function loadPage() {
  setLinkKey(location.hash.slice(1));
  const [{ advertiser, expires_at }, stats] = await Promise.all([fetchJson("keys/current"), fetchJson("campaign-stats")]);
  campaigns = sortByStatus(stats.campaigns);
  const totals = SUMMED_FIELDS.map((name) => [name, campaigns.reduce((sum, campaign) => sum + Number(campaign[name]), 0)]);
  setContent(getElement("name"), advertiser);
  setContent(getElement("expiry"), expires_at && `This link expires on ${formatTime(expires_at)}.`);
  setContent(getElement("tiles"), ...createCampaignTiles(Object.fromEntries(totals)));
  setContent(getElement("campaigns"), campaigns.length
    ? createTable({ Campaign: ({ campaign }) => campaign, ...DELIVERY_COLUMNS }, campaigns, { textColumnCount: 3 })
    : createEmptyMessage("No campaigns yet."));
  setContent(getElement("campaign"), ...campaigns.map(({ campaign }) => new Option(campaign)));
  chart.element.querySelector("header").append(getElement("campaign"));
  getElement("report").append(chart.element);
  chart.element.hidden = !campaigns.length;
  setVisible("report", true);
  if (campaigns.length) await renderChart();
}

async function renderChart() {
  const stats = await fetchJson(`campaigns/${getElement("campaign").value}/stats`);
  if (stats.campaign === getElement("campaign").value) chart.render(stats);
}

async function downloadTotals() {
  const rows = [CSV_FIELDS, ...campaigns.map((campaign) => CSV_FIELDS.map((name) => campaign[name]))];
  saveFile(new Blob(rows.map((row) => `${row.join(",")}\r\n`), { type: "text/csv" }), "campaigns.csv");
}

async function downloadDailyReport() {
  saveFile(await (await sendRequest("GET", "report?format=csv&by=day")).blob(), "daily-report.csv");
}

async function runTask(task) {
  setContent(getElement("connection-error"));
  await task().catch((error) => {
    const message = error.status === 401 ? "This link has expired or is not valid. Ask the publisher for a new one" : error.message;
    setContent(getElement("connection-error"), `${message}.`);
  });
}

getElement("campaign").addEventListener("change", () => runTask(renderChart));
getElement("download-totals").addEventListener("click", () => runTask(downloadTotals));
getElement("download-daily").addEventListener("click", () => runTask(downloadDailyReport));
window.addEventListener("hashchange", () => location.reload());
runTask(loadPage);
