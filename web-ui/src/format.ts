// Numbers as people read them.

const threeDigits = new Intl.NumberFormat("en", { minimumSignificantDigits: 3, maximumSignificantDigits: 3 });
const plain = new Intl.NumberFormat("en");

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

/** A whole number, such as "12,000". */
export function formatCount(count: number): string {
  return plain.format(count);
}

/** A count of things, such as "1 rank" or "3 ranks". */
export function countOf(count: number, noun: string): string {
  return `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
}
