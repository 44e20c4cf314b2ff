// The stretch of time that the waterfall shows.

import { clamp, range } from "../numbers";

const SHORTEST_US = 10;
const TICK_SPACING_PX = 64;

/** A stretch of time, in microseconds. */
export interface Span {
  from: number;
  to: number;
}

/** A span that holds a step. The `earlier` one stays while it fits, so that a live picture holds still. */
export function spanFor(stepUs: number, earlier: Span | null): Span {
  if (earlier !== null && stepUs <= earlier.to && stepUs > 0.68 * earlier.to) return earlier;
  return { from: 0, to: Math.max(stepUs * 1.08, SHORTEST_US) };
}

/** The nearest span to the `wanted` one that lies within the `whole`; null if that is all of it. */
export function within(wanted: Span, whole: Span): Span | null {
  const length = Math.max(wanted.to - wanted.from, SHORTEST_US);
  if (length >= whole.to) return null;
  const from = clamp(wanted.from, 0, whole.to - length);
  return { from, to: from + length };
}

/** A span `factor` times as long, in which the time `around` keeps its place. */
export function scaled({ from, to }: Span, factor: number, around = (from + to) / 2): Span {
  return { from: around - (around - from) * factor, to: around + (to - around) * factor };
}

/** A span moved by a `share` of its length. */
export function shifted({ from, to }: Span, share: number): Span {
  return { from: from + (to - from) * share, to: to + (to - from) * share };
}

/** A span laid over a width in pixels. */
export class TimeAxis {
  constructor(
    readonly span: Span,
    readonly width: number,
  ) {}

  x(microseconds: number): number {
    return ((microseconds - this.span.from) / (this.span.to - this.span.from)) * this.width;
  }

  timeAt(x: number): number {
    return this.span.from + (x / this.width) * (this.span.to - this.span.from);
  }

  /** Round times, far enough apart to be labelled. */
  ticks(): number[] {
    const least = Math.max(this.timeAt(TICK_SPACING_PX) - this.span.from, 1);
    const power = 10 ** Math.floor(Math.log10(least));
    const interval = power * ([1, 2, 5].find((factor) => factor * power >= least) ?? 10);
    return range(Math.ceil(this.span.from / interval), this.span.to / interval + 1)
      .map((count) => count * interval)
      .filter((tick) => tick <= this.span.to);
  }
}
