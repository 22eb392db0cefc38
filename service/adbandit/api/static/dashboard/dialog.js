// The modal dialog: it shows one form at a time, submits it and displays its errors.

import { createElement, getElement, setContent } from "./dom.js";
import { clearFieldErrors, revealControl, showFieldErrors } from "./form_errors.js";

const dialog = getElement("dialog");

/** True while a write is in flight. It cannot be recalled, so the dialog cannot be dismissed. */
const isLocked = () => dialog.getAttribute("closedby") === "none";

/**
 * Shows a form, and resolves when the dialog closes. `onSubmit` throws to keep it open;
 * with `staysOpen`, success does not close it either.
 * With `isAbortable`, Cancel stays enabled during `onSubmit` and aborts the signal passed to it.
 * Opened from another form, it replaces that form, and Cancel returns to it.
 */
export function openDialog({ title, content, submitLabel, onSubmit, isDestructive, isAbortable, isReadOnly, staysOpen, extraButton }) {
  const parentForm = dialog.open ? dialog.firstChild : null;
  const abortController = new AbortController();
  const errorMessage = createElement("p", { className: "error", role: "alert" });
  const submitButton = onSubmit && createElement("button", { className: isDestructive ? "danger" : "primary" }, submitLabel);
  const cancelButton = createElement("button", { type: "button", onclick: cancelForm }, onSubmit && !staysOpen ? "Cancel" : "Close");
  const body = createElement("fieldset", { disabled: isReadOnly }, ...content);
  const footer = createElement("footer", {}, extraButton, cancelButton, submitButton);
  const form = createElement("form", { onsubmit: submitForm },
    createElement("h2", { id: "dialog-title" }, title), body, createElement("div", { className: "form-bar" }, errorMessage, footer));

  function cancelForm() {
    if (parentForm) showForm(parentForm);
    else dialog.close();
  }

  function setSubmitting(isSubmitting) {
    for (const control of [body, ...footer.children]) control.disabled = isSubmitting;
    if (isAbortable) cancelButton.disabled = false;
    else dialog.setAttribute("closedby", isSubmitting ? "none" : "closerequest");
    form.ariaBusy = isSubmitting;
  }

  async function submitForm(event) {
    event.preventDefault();
    setContent(errorMessage);
    clearFieldErrors(form);
    setSubmitting(true);
    try {
      await onSubmit(abortController.signal);
      setSubmitting(false);
      if (staysOpen) submitButton.focus();
      else if (form.isConnected) dialog.close();
    } catch (error) {
      setSubmitting(false);
      const { message, control } = showFieldErrors(error, form);
      setContent(errorMessage, message);
      (control ?? submitButton).focus();
    }
  }

  form.addEventListener("invalid", ({ target }) => revealControl(target), true);
  showForm(form);
  if (isDestructive) cancelButton.focus();
  const { promise, resolve } = Promise.withResolvers();
  dialog.addEventListener("close", () => {
    if (dialog.open) return; // It has been reopened since the event was queued.
    abortController.abort();
    resolve();
  }, { signal: abortController.signal });
  return promise;
}

function showForm(form) {
  dialog.replaceChildren(form);
  if (dialog.open) form.querySelector("input, select, button").focus();
  else dialog.showModal();
}

export function showMessage(title, text) {
  return openDialog({ title, content: [createElement("p", {}, text)] });
}

export function confirmAction(title, warning, submitLabel, onSubmit) {
  return openDialog({ title, content: [createElement("p", {}, warning)], submitLabel, onSubmit, isDestructive: true });
}

// A browser without `closedby` closes the dialog on Escape even while it is locked.
dialog.addEventListener("close", () => isLocked() && dialog.showModal());
