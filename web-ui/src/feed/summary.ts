// The figures that the page derives from a step.

import type { Step } from "./records";

/** A step, as means over its ranks. */
export interface StepSummary {
  step: number;
  backwardUs: number;
  exposedUs: number;
  bytesSent: number;
}

/** A bucket in one step, as means over the ranks. */
export interface BucketSummary {
  reducingUs: number;
  bytesSent: number;
}

const sum = (values: number[]) => values.reduce((total, value) => total + value, 0);
const mean = (values: number[]) => sum(values) / Math.max(values.length, 1);

/** The middle value, or the upper of the middle two; 0 if there is none. */
export function median(values: number[]): number {
  return values.toSorted((left, right) => left - right)[values.length >> 1] ?? 0;
}

/** The headline figures of a step. */
export function summariseStep({ step, ranks }: Step): StepSummary {
  return {
    step,
    backwardUs: mean(ranks.map((rank) => rank.backward_us)),
    exposedUs: mean(ranks.map((rank) => rank.exposed_us)),
    bytesSent: mean(ranks.map((rank) => sum(rank.buckets.map((bucket) => bucket.bytes_sent)))),
  };
}

/** The figures of the bucket at `index` in the plan; null if the step has no timings for it, as for a tail. */
export function summariseBucket({ ranks }: Step, index: number): BucketSummary | null {
  const timings = ranks.flatMap((rank) => rank.buckets[index] ?? []);
  if (timings.length === 0) return null;
  return {
    reducingUs: mean(timings.map((timing) => timing.end_us - timing.start_us)),
    bytesSent: mean(timings.map((timing) => timing.bytes_sent)),
  };
}
