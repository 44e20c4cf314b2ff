// What the HTTP API sends. docs/dashboard.md describes each field.

/** A wrapped model. */
export interface Model {
  number: number;
  name: string;
}

/** One bucket of a plan. */
export interface Bucket {
  parameters: string[];
  bytes: number;
  dtype: string;
  layout: "dense" | "sparse";
  tail: boolean;
}

/** The buckets in launch order, and the policies that made them. */
export interface Plan {
  version: number;
  bucketing: string;
  reduction: string;
  buckets: Bucket[];
}

/** One bucket on one rank. */
export interface BucketTiming {
  ready_us: number;
  start_us: number;
  end_us: number;
  bytes_sent: number;
}

/** One rank's part of a step. */
export interface RankTiming {
  rank: number;
  backward_us: number;
  exposed_us: number;
  buckets: BucketTiming[];
}

/** One step on every rank. */
export interface Step {
  step: number;
  plan_version: number;
  ranks: RankTiming[];
}
