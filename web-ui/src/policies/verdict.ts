// Whether a figure changed by more than its noise.

import type { Spread, Summary } from "../api/schema";
import { countOf, formatShare, formatTime } from "../format";

const LEAST_STEPS = 20;

/**
 * Whether each median lies outside the other's 10th to 90th percentile. Step times drift, so a test that took the
 * steps as independent would find a gain in most swaps.
 */
function differ(before: Spread, after: Spread): boolean {
  const isOutside = ({ p50 }: Spread, { p10, p90 }: Spread) => p50 < p10 || p50 > p90;
  return isOutside(before, after) && isOutside(after, before);
}

/** Exposed time is less noisy than the step time, and so may show what that hides. */
function onExposed({ exposed_us: old }: Summary, { exposed_us: now }: Summary): string {
  if (old === null || now === null || !differ(old, now)) return "";
  return ` Exposed time did ${now.p50 < old.p50 ? "fall" : "rise"}, by ${formatTime(Math.abs(now.p50 - old.p50))}.`;
}

/** What a swap did to the step time, in words. */
export function verdictOn(before: Summary, after: Summary): { tone: "better" | "worse" | "unclear"; text: string } {
  const [old, now] = [before.step_us, after.step_us];
  if (old === null || now === null || Math.min(before.steps, after.steps) < LEAST_STEPS)
    return { tone: "unclear", text: `Too few steps to tell: each side needs ${countOf(LEAST_STEPS, "step")}.` };
  const change = formatShare(Math.abs(now.p50 - old.p50) / Math.max(old.p50, 1));
  if (!differ(old, now)) {
    const move = `the median step time ${now.p50 < old.p50 ? "fell" : "rose"} by ${change}, but the spreads overlap`;
    return { tone: "unclear", text: `No clear change: ${move}.${onExposed(before, after)}` };
  }
  return now.p50 < old.p50
    ? { tone: "better", text: `Faster: a step takes ${change} less time.` }
    : { tone: "worse", text: `Slower: a step takes ${change} more time.` };
}
