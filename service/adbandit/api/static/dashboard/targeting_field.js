// The editor for an ad's `targeting`: one row for each context key.

import { createElement } from "./dom.js";
import { FieldError } from "./form_errors.js";

const NAME = "targeting";
const LABEL = "Targeting";

export function createTargetingField() {
  let rows = [];
  const rowList = createElement("div", { className: "conditions" });
  const addButton = createElement("button", { type: "button", onclick: () => addRow().keyInput.focus() }, "Add a condition");
  const element = createElement("fieldset", { name: NAME, ariaLabel: LABEL },
    createElement("small", {}, "The request's context must meet every condition. Separate alternative values with commas."),
    rowList,
    createElement("div", {}, addButton));
  element.dataset.label = LABEL;

  function addRow(key = "", condition = []) {
    const row = createConditionRow(key, condition, () => {
      rows = rows.filter((other) => other !== row);
      row.element.remove();
      addButton.focus();
    });
    rows.push(row);
    rowList.append(row.element);
    return row;
  }

  function getValue() {
    const entries = rows.map((row) => row.getEntry()).filter(Boolean);
    const keys = entries.map(([key]) => key.toLowerCase());
    const duplicateKey = keys.find((key, index) => keys.indexOf(key) !== index);
    if (duplicateKey) throw new FieldError(NAME, `"${duplicateKey}" has more than one condition`);
    return entries.length ? Object.fromEntries(entries) : null;
  }

  function setValue(targeting) {
    rows = [];
    rowList.replaceChildren();
    for (const [key, condition] of Object.entries(targeting ?? {})) addRow(key, condition);
  }

  return { name: NAME, label: LABEL, element, getValue, setValue };
}

/** `condition` is a list of values, or { not: values }. */
function createConditionRow(initialKey, condition, onRemove) {
  const initialValues = condition.not ?? condition;
  const initialText = initialValues.join(", ");
  const keyInput = createElement("input", { value: initialKey, placeholder: "country", ariaLabel: "Context key" });
  const operatorSelect = createElement("select", { ariaLabel: "Operator" }, new Option("is"), new Option("is not"));
  const valuesInput = createElement("input", { value: initialText, placeholder: "US, CA", ariaLabel: "Values" });
  const removeButton = createElement("button", { type: "button", ariaLabel: "Remove the condition", onclick: onRemove }, "×");
  operatorSelect.value = condition.not ? "is not" : "is";

  /** Returns [key, condition], or null for a blank row. */
  function getEntry() {
    const key = keyInput.value.trim();
    // Unedited values are not parsed again, because one may contain a comma.
    const values = valuesInput.value === initialText
      ? initialValues
      : valuesInput.value.split(",").map((value) => value.trim()).filter(Boolean);
    if (!key && !values.length) return null;
    if (!key || !values.length) throw new FieldError(NAME, "each condition needs a key and at least one value");
    return [key, operatorSelect.value === "is" ? values : { not: values }];
  }

  return { element: createElement("div", {}, keyInput, operatorSelect, valuesInput, removeButton), keyInput, getEntry };
}
