// "Why is an ad not showing?": the result of /explain for a visitor that the operator describes.

import { REASON_LABELS } from "./ad_cells.js";
import { fetchJson } from "./api.js";
import { createBadge, createTable } from "./components.js";
import { openDialog } from "./dialog.js";
import { createElement, setContent } from "./dom.js";
import { createField, createFieldRow, indexByName, LINE_LIST, listEnteredValues } from "./fields.js";
import { FieldError } from "./form_errors.js";
import { formatIdentifier, formatPercent } from "./format.js";

const COLUMNS = {
  Ad: ({ ad_id }) => ad_id,
  Result: ({ reason, probability }) => {
    if (reason) return createBadge(REASON_LABELS[reason] ?? formatIdentifier(reason), "inactive");
    return probability ? createBadge("Eligible", "positive") : createBadge("Eligible, but another ad ranks higher");
  },
  Probability: ({ probability }) => formatPercent(probability),
};

export function explainRequest({ placementId, settings }) {
  const fields = indexByName([
    createField("context.device", "Device", { options: [["desktop"], ["mobile"], ["tablet"]] }),
    createField("context.country", "Country", { placeholder: "US" }),
    createField("user", "User id", { hint: "For frequency caps" }),
    createField("segment", "Segment", { options: [["None", ""], ...settings.segments.map((name) => [name])] }),
  ]);
  const contextField = createField("context", "Other context", { ...LINE_LIST, placeholder: "topic = python, sql", hint: "One key per line" });
  const result = createElement("div", { role: "status" });

  async function showExplanation() {
    setContent(result);
    const query = new URLSearchParams([...listEnteredValues(fields), ...(contextField.getValue() ?? []).flatMap(parseContextLine)]);
    const { ads } = await fetchJson(`placements/${placementId}/explain?${query}`);
    setContent(result, createTable(COLUMNS, ads, { textColumnCount: 2 }));
    result.scrollIntoView();
  }

  const content = [
    createElement("p", {}, "Describe a visitor. Nothing is served or counted."),
    createFieldRow(fields["context.device"], fields["context.country"]),
    createFieldRow(fields.user, fields.segment),
    contextField.element,
    result,
  ];
  return openDialog({ title: "Why is an ad not showing?", content, submitLabel: "Explain", onSubmit: showExplanation, staysOpen: true });
}

/** Returns a query parameter for each value in a line such as "topic = python, sql". */
function parseContextLine(line) {
  const [, key, values] = /^(.+?)\s*=\s*(.+)$/.exec(line) ?? [];
  if (!key) throw new FieldError("context", `"${line}" should have the form key = value`);
  return values.split(",").map((value) => [`context.${key}`, value.trim()]);
}
