// DOM helpers. String children become text nodes, so user input is never parsed as HTML.

const OBJECT_URL_LIFETIME_MS = 60_000;

export const getElement = (id) => document.getElementById(id);

/** Falsy children are skipped, which allows `condition && child`. */
export function createElement(tagName, properties, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children.filter(Boolean));
  return element;
}

/** Replaces the children only if they differ, which preserves selection and screen reader position. Keeps the focus. */
export function setContent(parent, ...children) {
  const container = createElement("div", {}, ...children);
  if (container.innerHTML === parent.innerHTML) return;
  const listControls = () => [...parent.querySelectorAll("a, button")];
  const getTarget = ({ href, dataset }) => href ?? `${dataset.action} ${dataset.actionArguments}`;
  const focusedControl = parent.querySelector(":focus");
  const focusedIndex = listControls().indexOf(focusedControl);
  parent.replaceChildren(...container.childNodes);
  if (!focusedControl) return;
  const successor = listControls().find((control) => getTarget(control) === getTarget(focusedControl)) ?? listControls()[focusedIndex];
  successor?.focus({ preventScroll: true });
}

export function setVisible(id, isVisible) {
  getElement(id).hidden = !isVisible;
}

export function saveFile(blob, fileName) {
  const href = URL.createObjectURL(blob);
  createElement("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), OBJECT_URL_LIFETIME_MS);
}
