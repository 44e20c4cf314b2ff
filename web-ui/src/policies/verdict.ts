// Whether a figure changed by more than its noise.

import type { Fault, Spread, Summary } from "../api/schema";
import { countOf, formatShare, formatTime } from "../format";

const LEAST_STEPS = 20;

interface Verdict {
  tone: "better" | "worse" | "unclear";
  text: string;
}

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

/** A job may well be faster without its policy, but nobody chose that. */
export function verdictOnFault({ policy }: Fault): Verdict {
  return { tone: "worse", text: `${policy} failed. The job no longer does the same work, so a lower time is no gain.` };
}

/** What a swap did to the step time, in words. With `mayGrow`, more steps may come under it. */
export function verdictOn(before: Summary, after: Summary, mayGrow: boolean): Verdict {
  const [old, now] = [before.step_us, after.step_us];
  const tooFew = ({ steps }: Summary, when: string): Verdict => ({
    tone: "unclear",
    text: `No telling: ${countOf(steps, "step")} ran ${when} this swap, and each side needs ${LEAST_STEPS}.`,
  });
  if (old === null || before.steps < LEAST_STEPS) return tooFew(before, "before");
  if (now === null || after.steps < LEAST_STEPS)
    return mayGrow
      ? { tone: "unclear", text: `Measuring: ${after.steps} of ${LEAST_STEPS} steps.` }
      : tooFew(after, "under");
  const change = formatShare(Math.abs(now.p50 - old.p50) / Math.max(old.p50, 1));
  if (!differ(old, now)) {
    const move = `the median step time ${now.p50 < old.p50 ? "fell" : "rose"} by ${change}, but the spreads overlap`;
    return { tone: "unclear", text: `No clear change: ${move}.${onExposed(before, after)}` };
  }
  return now.p50 < old.p50
    ? { tone: "better", text: `Faster: a step takes ${change} less time.` }
    : { tone: "worse", text: `Slower: a step takes ${change} more time.` };
}
