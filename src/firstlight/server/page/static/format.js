// Numbers, as people read them.

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const SHORT = new Intl.NumberFormat("en", { maximumSignificantDigits: 2 });

export const number = (value) => (value >= 10 ? WHOLE : SHORT).format(value);
export const count = (value, noun) => `${WHOLE.format(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (share) => `${number(100 * share)}%`;

export function duration(seconds) {
  if (seconds < 0.9995) return `${number(1000 * seconds)} ms`;
  if (seconds < 100) return `${seconds.toFixed(1)} s`;
  return seconds < 6000 ? `${Math.round(seconds / 60)} min` : `${number(seconds / 3600)} h`;
}

export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, size)) / 10));
  return `${number(size / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
