// Revenue by advertiser for a date range, and a printable invoice.

import { fetchJson } from "./api.js";
import { createEmptyMessage, createTable, createViewElement, createViewHeader } from "./components.js";
import { createElement, setContent } from "./dom.js";
import { createField } from "./fields.js";
import { formatExactMoney, formatInteger, formatIsoDate } from "./format.js";

const EMPTY_TEXT = "No campaign delivered in this period.";
const LINE_COLUMNS = {
  Campaign: ({ campaign, kind, description }) => [campaign, kind === "credit" && createElement("small", {}, `Credit for ${description}`)],
  Impressions: ({ impressions }) => formatInteger(impressions),
  Clicks: ({ clicks }) => formatInteger(clicks),
  Billed: ({ billed_units, pricing }) => (pricing ? `${formatInteger(billed_units)} ${pricing === "cpc" ? "clicks" : "impressions"}` : "–"),
  Price: ({ price, pricing }) => (pricing ? `${formatExactMoney(price)} ${pricing.toUpperCase()}` : "Free"),
  Amount: ({ amount }) => formatExactMoney(amount),
};

const getAdvertiserLabel = ({ advertiser }) => advertiser ?? "No advertiser";

/** A credit's counts are left out, because that delivery did happen. */
function formatDeliveredCount(invoices, name) {
  const charges = invoices.flatMap(({ lines }) => lines).filter(({ kind }) => kind === "charge");
  return formatInteger(charges.reduce((sum, line) => sum + line[name], 0));
}

export function createRevenueView(query, requestRefresh) {
  const today = formatIsoDate();
  const fields = [
    createField("since", "First day", { type: "date", value: query.get("since") ?? `${today.slice(0, 8)}01`, onchange: requestRefresh }),
    createField("until", "Last day", { type: "date", value: query.get("until") ?? today, onchange: requestRefresh }),
  ];
  const card = createElement("section", { className: "card" });
  const getRange = () => Object.fromEntries(fields.map((field) => [field.name, field.getValue()]));

  async function refresh() {
    const range = getRange();
    if (!(range.since && range.since <= range.until)) return setContent(card, createEmptyMessage("Choose a last day on or after the first day."));
    const rangeQuery = `${new URLSearchParams(range)}`;
    history.replaceState(null, "", `#/revenue?${rangeQuery}`);
    const { invoices, total } = await fetchJson(`invoices?${rangeQuery}`);
    if (rangeQuery !== `${new URLSearchParams(getRange())}`) return; // A newer request is in flight.
    const columns = {
      Advertiser: getAdvertiserLabel,
      Impressions: (invoice) => formatDeliveredCount([invoice], "impressions"),
      Clicks: (invoice) => formatDeliveredCount([invoice], "clicks"),
      Revenue: (invoice) => formatExactMoney(invoice.total),
      Document: ({ advertiser }) => advertiser && createElement("a", {
        href: `#/invoice?${new URLSearchParams({ ...range, advertiser })}`,
        ariaLabel: `Invoice for ${advertiser}`,
      }, "Invoice"),
    };
    const totalCells = ["Total", formatDeliveredCount(invoices, "impressions"), formatDeliveredCount(invoices, "clicks"), formatExactMoney(total), ""];
    const rows = invoices.toSorted((left, right) => right.total_micros - left.total_micros);
    setContent(card, rows.length ? createTable(columns, rows, { totalCells }) : createEmptyMessage(EMPTY_TEXT));
  }

  const element = createViewElement(
    createViewHeader("Revenue", ...fields.map((field) => field.element)),
    card,
    createElement("p", { className: "hint" }, "Days are in each campaign's time zone. Revenue is net of credits."));
  return { title: "Revenue", parentHash: "#/revenue", element, refresh };
}

export function createInvoiceView(query) {
  const documents = createViewElement();

  async function refresh() {
    const { since, until, invoices } = await fetchJson(`invoices?${query}`);
    setContent(documents, !invoices.length && createEmptyMessage(EMPTY_TEXT), ...invoices.map((invoice) => (
      createElement("article", { className: "card invoice" },
        createElement("header", {}, createElement("h2", {}, getAdvertiserLabel(invoice)), `${since} to ${until}`),
        createTable(LINE_COLUMNS, invoice.lines, { totalCells: ["Total", "", "", "", "", formatExactMoney(invoice.total)] })))));
  }

  const printButton = createElement("button", { className: "primary", onclick: () => print() }, "Print");
  const title = ["Invoice", query.get("advertiser")].join(" ");
  return { title, parentHash: "#/revenue", element: createViewElement(createViewHeader("Invoice", printButton), documents), refresh };
}
