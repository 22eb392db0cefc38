// Elements that several views share.

import { createElement } from "./dom.js";

export function createTile(title, value, note, className = "") {
  return createElement("div", { className: `card ${className}` },
    createElement("dt", {}, title), createElement("dd", {}, value), createElement("dd", { className: "hint" }, note));
}

/** `columns` maps each title to a function from a row to its content. `textColumnCount` columns are left-aligned. */
export function createTable(columns, rows, { textColumnCount = 1, totalCells } = {}) {
  const titles = Object.keys(columns);
  const getClassName = (index) => (index < textColumnCount ? "text" : "");
  const createRow = (cells) => createElement("tr", {}, ...cells.map((content, index) => {
    const cell = createElement("td", { className: getClassName(index) }, ...[content].flat());
    cell.dataset.title = titles[index]; // Narrow screens show it in place of the header.
    return cell;
  }));
  const headers = titles.map((title, index) => createElement("th", { scope: "col", className: getClassName(index) }, title));
  return createElement("table", { className: "records" },
    createElement("thead", {}, createElement("tr", {}, ...headers)),
    createElement("tbody", {}, ...rows.map((row) => createRow(Object.values(columns).map((getContent) => getContent(row))))),
    totalCells && createElement("tfoot", {}, createRow(totalCells)));
}

/** A click calls the function named `action` in main.js with the state and `actionArguments`. */
export function createActionButton(label, properties, action, ...actionArguments) {
  const button = createElement("button", properties, label);
  Object.assign(button.dataset, { action, actionArguments: JSON.stringify(actionArguments) });
  return button;
}

export function createCard(title, controls, ...children) {
  const header = createElement("header", {}, createElement("h2", {}, title), ...controls);
  return createElement("section", { className: "card", ariaLabel: title }, header, ...children);
}

export function createViewHeader(title, ...controls) {
  return createElement("header", {}, createElement("h1", {}, title), createElement("div", { className: "toolbar" }, ...controls));
}

export const createViewElement = (...children) => createElement("div", { className: "view" }, ...children);
export const createEmptyMessage = (text) => createElement("div", { className: "empty" }, createElement("p", {}, text));
export const createBadge = (text, className = "") => createElement("span", { className: `badge ${className}` }, text);
