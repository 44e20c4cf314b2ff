// A step's ranks on one clock, and the phases of a bucket.

import type { BucketTiming, RankTiming } from "../api/schema";
import { greatest, quantile } from "../numbers";

/** A rank's timings, with their places on the picture's clock. Forward is left out of that. */
export interface Lane extends RankTiming {
  /** Where the ranks' waits before backward end. */
  waitsEndUs: number;
  /** Where its backward begins. */
  offsetUs: number;
}

export interface Phase {
  /** Also the name of its colour. */
  name: string;
  label: string;
  from: keyof BucketTiming & `${string}_us`;
  to: keyof BucketTiming & `${string}_us`;
  /** As a share of the row's height. With the hatching, it tells the phases apart without their colours. */
  thickness: number;
}

export const PHASES: Phase[] = [
  { name: "filling", label: "Filling", from: "first_us", to: "ready_us", thickness: 0.45 },
  { name: "queued", label: "Queued", from: "ready_us", to: "start_us", thickness: 0.17 },
  { name: "waiting", label: "Waiting for peers", from: "start_us", to: "met_us", thickness: 0.7 },
  { name: "transferring", label: "Transferring", from: "met_us", to: "end_us", thickness: 0.7 },
];

/** Lines the ranks up by the instants at which they met, so that they need no common clock. */
export function lanesOf(ranks: RankTiming[]): Lane[] {
  const reference = ranks[0]?.buckets ?? [];
  const lanes = ranks.map((rank) => {
    const lags = rank.buckets.map((bucket, index) => (reference[index] ?? bucket).met_us - bucket.met_us);
    return { ...rank, offsetUs: quantile(lags, 0.5) };
  });
  const leadUs = greatest(lanes.map((lane) => -lane.offsetUs));
  const waitsEndUs = greatest(lanes.map((lane) => lane.wait_before_us));
  return lanes.map((lane) => ({ ...lane, waitsEndUs, offsetUs: waitsEndUs + lane.offsetUs + leadUs }));
}

/** When the last rank was done. */
export function endOf(lanes: Lane[]): number {
  const ownEnd = (lane: Lane) =>
    Math.max(lane.backward_us + lane.exposed_us, greatest(lane.buckets.map((bucket) => bucket.end_us)));
  return greatest(lanes.map((lane) => lane.offsetUs + ownEnd(lane)));
}
