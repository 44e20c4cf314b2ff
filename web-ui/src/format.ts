// Numbers as people read them.

const threeDigits = new Intl.NumberFormat("en", { minimumSignificantDigits: 3, maximumSignificantDigits: 3 });
const threeDigitsAtMost = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const twoDigitsAtMost = new Intl.NumberFormat("en", { maximumSignificantDigits: 2 });
// Deep in a zoom, the ticks of a step of seconds are microseconds apart.
const plain = new Intl.NumberFormat("en", { maximumFractionDigits: 6 });

function timeUnit(microseconds: number): [name: string, microseconds: number] {
  if (microseconds >= 999_500) return ["s", 1e6];
  return microseconds >= 999.5 ? ["ms", 1e3] : ["µs", 1];
}

/** A measured time, such as "12.0 ms". The digits are fixed in number, so that a live figure holds still. */
export function formatTime(microseconds: number): string {
  const [unit, size] = timeUnit(microseconds);
  return `${size === 1 ? Math.round(microseconds) : threeDigits.format(microseconds / size)} ${unit}`;
}

/** A round time on an axis, such as "12 ms". */
export function formatTick(microseconds: number): string {
  const [unit, size] = timeUnit(microseconds);
  return microseconds === 0 ? "0" : `${plain.format(microseconds / size)} ${unit}`;
}

/** A size, such as "1.50 MiB". */
export function formatBytes(bytes: number): string {
  let text = `${Math.round(bytes)} B`;
  let value = bytes;
  for (const unit of ["KiB", "MiB", "GiB", "TiB"]) {
    if (value < 999.5) break;
    value /= 1024;
    text = `${threeDigits.format(value)} ${unit}`;
  }
  return text;
}

/** Enough of a SHA-256 to tell two builds of a policy apart. */
export function formatHash(sha256: string | null): string {
  return sha256?.slice(0, 8) ?? "unknown";
}

/** A whole number, such as "12,000". */
export function formatCount(count: number): string {
  return plain.format(count);
}

/** A count of things, such as "1 rank" or "3 ranks". */
export function countOf(count: number, noun: string): string {
  return `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** A share from 0 to 1, such as "42%". Below a tenth it has a decimal, so that a small cost does not read as none. */
export function formatShare(share: number): string {
  return `${(100 * share).toFixed(share > 0 && share < 0.0995 ? 1 : 0)}%`;
}

/** A relative error, such as "0.17%". */
export function formatError(error: number): string {
  return `${twoDigitsAtMost.format(100 * error)}%`;
}

/** A gradient's norm, which may be of any size, such as "0.0412" or "3e-7". */
export function formatNorm(norm: number): string {
  const isPlain = norm === 0 || (norm >= 1e-3 && norm < 1e5);
  return isPlain ? threeDigitsAtMost.format(norm) : Number(norm.toPrecision(2)).toExponential().replace("+", "");
}

/** A time since 1970, by the reader's calendar and clock. */
export function formatDate(microseconds: number): string {
  return new Date(microseconds / 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
}

/** Numbers in rising order with their runs joined, such as "0–3, 5". */
export function formatRuns(numbers: number[]): string {
  const all = new Set(numbers);
  const ends = numbers.filter((number) => !all.has(number + 1));
  return numbers
    .filter((number) => !all.has(number - 1))
    .map((start, index) => (start === ends[index] ? `${start}` : `${start}–${ends[index] ?? ""}`))
    .join(", ");
}

/** A loss scale, which is mostly a power of two, such as "2^16" with the exponent raised. */
export function formatScale(scale: number): string {
  const exponent = Math.log2(scale);
  if (!Number.isInteger(exponent) || (exponent >= 0 && exponent < 10)) return threeDigitsAtMost.format(scale);
  return `2${String(exponent).replace(/./g, (sign) => "⁻⁰¹²³⁴⁵⁶⁷⁸⁹".charAt("-0123456789".indexOf(sign)))}`;
}

/** From one formatted value to another, with a shared unit only once, such as "12.0–14.5 ms". */
export function formatRange(from: string, to: string): string {
  const unit = /[^\d.,]*$/.exec(to)?.[0] ?? "";
  const bare = from.slice(0, from.length - unit.length);
  return from.endsWith(unit) && /\d$/.test(bare) ? `${bare}–${to}` : `${from} – ${to}`;
}
