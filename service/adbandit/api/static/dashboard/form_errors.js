// Translates errors from the API's field names to the labels of a form.

import { createElement } from "./dom.js";

/** An error in the same shape as a 422, for a check that the form itself makes. */
export class FieldError extends Error {
  constructor(field, message) {
    super(message);
    this.errors = [{ field, message }];
  }
}

/** Displays each message beside its field. Returns a summary, and the first invalid control if there is one. */
export function showFieldErrors(error, form) {
  if (!error.errors?.length && error.status !== 422) return { message: `${error.message}.` };
  const errors = error.errors.length ? error.errors : [{ field: "", message: error.message }];
  // The API names a campaign's invalid ad in the message, not in the field's path.
  const adGroup = findNamedControl(form, `ad:${/^campaign "[^"]*", ad "([^"]*)": /.exec(error.message)?.[1]}`);
  const controls = errors.map(({ field }) => (adGroup ? findControl(adGroup, `ad.${field}`) : findControl(form, field)));
  const sentences = errors.map(({ message }, index) => {
    const text = rewriteMessage(message, form);
    const sentence = `${text[0].toUpperCase()}${text.slice(1)}.`;
    const control = controls[index];
    if (!control) return sentence;
    control.ariaInvalid = true;
    (control.closest("label") ?? control).append(createElement("small", { className: "error field-error" }, sentence));
    revealControl(control);
    return control.dataset.label ? `${control.dataset.label}: ${text}.` : sentence;
  });
  return { message: sentences.join(" "), control: controls.find(Boolean) };
}

export function clearFieldErrors(form) {
  for (const message of form.querySelectorAll(".field-error")) message.remove();
  for (const control of form.elements) control.ariaInvalid = null;
}

export function revealControl(control) {
  control.closest("details")?.setAttribute("open", "");
}

/** Returns the control whose name is the longest prefix of `path`: "origins" for "origins.0". */
function findControl(form, path) {
  if (!path) return undefined;
  return findNamedControl(form, path) ?? findControl(form, path.split(".").slice(0, -1).join("."));
}

function findNamedControl(form, name) {
  return [...form.elements].find((control) => control.name === name);
}

function rewriteMessage(message, form) {
  return message
    .replace(/^(placement|campaign) "[^"]*"(, ad "[^"]*")?: /, "")
    .replace(/^(Input|String|List|Tuple|Dictionary|Value) (?=should)/, "")
    .replace(/ after validation/, "")
    .replace(/should match pattern '.*?'/, "should have only letters, digits, dots, dashes and underscores")
    .replace(/(?<!['"])\b[a-z]+(_[a-z]+)+\b/g, (name) => {
      const label = findNamedControl(form, name)?.dataset.label;
      return label ? `“${label}”` : name;
    });
}
