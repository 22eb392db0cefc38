// Adding, editing, pausing and resuming an ad.

import { sendRequest } from "./api.js";
import { createElement } from "./dom.js";
import {
  createCheckboxField, createCollapsedSection, createDateTimeField, createField, createFieldRow, createObjectField, indexByName,
  INTEGER, JSON_TEXT, LINE_LIST, NUMBER, PERCENTAGE, TEXT_AREA,
} from "./fields.js";
import { openCreateDialog, openEditDialog } from "./resource_form.js";
import { createTargetingField } from "./targeting_field.js";

const SECONDS_PER_DAY = 86_400;

export function addAd({ placementId, settings }) {
  const collectionPath = `placements/${placementId}/ads`;
  return openCreateDialog({ title: "Add an ad", submitLabel: "Add", collectionPath, form: createAdForm(settings.timezone) });
}

export function editAd({ placementId, settings, session }, adId) {
  const form = createAdForm(settings.timezone);
  form.content.unshift(createElement("p", {}, "An edited ad keeps its counts. To test a new creative, add a new ad."));
  return openEditDialog({
    title: `Ad ${adId}`,
    isReadOnly: !session.can_manage,
    id: adId,
    path: `placements/${placementId}/ads/${adId}`,
    form,
    deleteWarning: "What the policy learned about this ad is deleted.",
  });
}

export function setAdPaused({ placementId }, adId, paused) {
  return sendRequest("PATCH", `placements/${placementId}/ads/${adId}`, { body: { paused } });
}

export function createCreativeFields(namePrefix = "") {
  return [
    createField(`${namePrefix}title`, "Title"),
    createField(`${namePrefix}text`, "Text", TEXT_AREA),
    createField(`${namePrefix}url`, "Link", { type: "url" }),
    createField(`${namePrefix}image`, "Image URL", { type: "url" }),
    createField(`${namePrefix}data`, "Data (JSON)", JSON_TEXT),
    createObjectField(`${namePrefix}prior`, "Prior", {
      impressions: ["Prior impressions", { ...INTEGER, hint: "A warm start for the policy; never reported" }],
      clicks: ["Prior clicks", INTEGER],
    }, { requiredKeys: ["impressions", "clicks"] }),
  ];
}

/** The fields that ads and campaigns share. `timeZone` is a name or a description, for hints. */
export function createEligibilityFields(timeZone) {
  return [
    createTargetingField(),
    createField("schedule", "Weekly schedule", { ...LINE_LIST, placeholder: "mon-fri 09:00-17:00", hint: `One period per line, in ${timeZone}` }),
    createDateTimeField("starts_at", "Starts", `In ${timeZone}. The time is optional`),
    createDateTimeField("ends_at", "Ends", "Without a time, the day is included"),
    createObjectField("frequency_cap", "Frequency cap", {
      impressions: ["Impressions per user", INTEGER],
      per_s: ["Frequency window (seconds)", { ...NUMBER, placeholder: SECONDS_PER_DAY }],
    }, { requiredKeys: ["impressions"], defaults: { per_s: SECONDS_PER_DAY } }),
  ];
}

function createAdForm(timeZone) {
  const fields = indexByName([
    ...createCreativeFields(),
    ...createEligibilityFields(timeZone),
    createField("advertiser", "Advertiser"),
    createField("value", "Value of a click", NUMBER),
    createField("max_impressions", "Total impression cap", INTEGER),
    createField("daily_impressions", "Daily impression cap", INTEGER),
    createField("min_share", "Guaranteed share (%)", PERCENTAGE),
    createCheckboxField("fallback", "Fallback: serve only when no other ad is eligible"),
  ]);
  const content = [
    fields.title.element,
    fields.text.element,
    createFieldRow(fields.url, fields.image),
    createFieldRow(fields.advertiser, fields.value),
    createCollapsedSection("Targeting", fields.targeting.element),
    createCollapsedSection("Schedule, caps and more",
      createFieldRow(fields.starts_at, fields.ends_at),
      fields.schedule.element,
      createFieldRow(fields.max_impressions, fields.daily_impressions),
      ...[fields.frequency_cap, fields.min_share, fields.prior, fields.data, fields.fallback].map((field) => field.element)),
  ];
  return { fields, content };
}
