// Number and label formatting.

const createFormatter = (options) => new Intl.NumberFormat("en", options).format;

export const formatInteger = createFormatter({ maximumFractionDigits: 0 });
export const formatRate = createFormatter({ style: "percent", minimumFractionDigits: 2 });
export const formatPercent = createFormatter({
  style: "percent",
  maximumSignificantDigits: 3,
  maximumFractionDigits: 2,
  roundingPriority: "lessPrecision",
});

// Three significant digits, but never fewer than the integer part has.
const DECIMAL_OPTIONS = { maximumSignificantDigits: 3, maximumFractionDigits: 0, roundingPriority: "morePrecision" };
export const formatDecimal = createFormatter(DECIMAL_OPTIONS);
export const formatSignedDecimal = createFormatter({ ...DECIMAL_OPTIONS, signDisplay: "exceptZero" });
export const formatSignedInteger = createFormatter({ maximumFractionDigits: 0, signDisplay: "exceptZero" });

export const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;
export const formatIdentifier = (identifier) => identifier.replaceAll("_", " ");

export const formatMoney = createFormatter({ minimumFractionDigits: 2, maximumFractionDigits: 2 });
export const formatExactMoney = createFormatter({ minimumFractionDigits: 2, maximumFractionDigits: 6 });
export const formatTime = (isoTime) => new Date(isoTime).toLocaleString("en", { dateStyle: "medium", timeStyle: "long" });

/** Returns the local date `dayOffset` days from today, as YYYY-MM-DD. */
export function formatIsoDate(dayOffset = 0) {
  const now = new Date();
  return new Date(Date.UTC(now.getFullYear(), now.getMonth(), now.getDate() + dayOffset)).toISOString().slice(0, 10);
}
