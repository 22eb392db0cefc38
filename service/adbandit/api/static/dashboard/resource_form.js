// Creating, editing and deleting a placement, an ad or a campaign, with optimistic concurrency.
// A `form` is { fields, content }: the fields by name, and the elements that lay them out.

import { fetchResource, sendRequest } from "./api.js";
import { confirmAction, openDialog } from "./dialog.js";
import { createElement } from "./dom.js";
import { createField, ID } from "./fields.js";
import { FieldError } from "./form_errors.js";

const PRECONDITION_FAILED = 412;
const isEqual = (left, right) => JSON.stringify(left) === JSON.stringify(right);

/** Sets the fields from `resource`, and returns their values, against which edits are detected. */
function loadFields(fields, resource) {
  for (const field of fields) field.setValue(resource[field.name]);
  return Object.fromEntries(fields.map((field) => [field.name, field.getValue()]));
}

function buildPatch(fields, initialValues) {
  const entries = fields.map((field) => [field.name, field.getValue()]);
  return Object.fromEntries(entries.filter(([name, value]) => !isEqual(value, initialValues[name])));
}

/** Resolves to the new id, or to undefined if the dialog was canceled. */
export async function openCreateDialog({ title, submitLabel, collectionPath, form, defaults = {} }) {
  const idField = createField("id", "Id", ID);
  const fields = Object.values(form.fields);
  const initialValues = loadFields(fields, defaults);
  let createdId;

  async function createResource() {
    const id = idField.getValue();
    const body = buildPatch(fields, initialValues);
    try {
      await sendRequest("PUT", `${collectionPath}/${id}`, { body, headers: { "if-none-match": "*" } });
    } catch (error) {
      throw error.status === PRECONDITION_FAILED ? new FieldError("id", `"${id}" already exists`) : error;
    }
    createdId = id;
  }

  await openDialog({ title, content: [idField.element, ...form.content], submitLabel, onSubmit: createResource });
  return createdId;
}

export async function openEditDialog({ title, id, path, form, deleteWarning, isReadOnly }) {
  const fields = Object.values(form.fields);
  let resource = await fetchResource(path);
  const initialValues = loadFields(fields, resource.value);
  if (isReadOnly) return openDialog({ title, content: form.content, isReadOnly });

  /** Loads the current version into the fields that `patch` leaves out; returns those that changed. */
  async function reloadResource(patch) {
    const previousValue = resource.value;
    resource = await fetchResource(path);
    const changedFields = fields.filter(({ name }) => !isEqual(previousValue[name], resource.value[name]));
    Object.assign(initialValues, loadFields(changedFields.filter(({ name }) => !(name in patch)), resource.value));
    return changedFields;
  }

  async function saveResource() {
    const patch = buildPatch(fields, initialValues);
    try {
      await sendRequest("PATCH", path, { body: patch, headers: { "if-match": resource.etag } });
    } catch (error) {
      if (error.status !== PRECONDITION_FAILED) throw error;
      const labels = (await reloadResource(patch)).map((field) => `“${field.label}”`);
      throw new Error(`Not saved: ${labels.join(", ") || id} changed elsewhere since you opened this form. `
        + "Your input is kept and the other fields are up to date. Save again to apply it");
    }
  }

  async function deleteResource() {
    try {
      await sendRequest("DELETE", path, { headers: { "if-match": resource.etag } });
    } catch (error) {
      if (error.status !== PRECONDITION_FAILED) throw error;
      await reloadResource(buildPatch(fields, initialValues));
      throw new Error(`Not deleted: ${id} changed elsewhere since you opened it. Delete again to confirm`);
    }
  }

  const warning = `${deleteWarning} This cannot be undone. Reports keep their totals.`;
  const onclick = () => confirmAction(`Delete ${id}?`, warning, "Delete", deleteResource);
  const extraButton = createElement("button", { type: "button", className: "borderless error", onclick }, "Delete…");
  await openDialog({ title, content: form.content, submitLabel: "Save", onSubmit: saveResource, extraButton });
}
