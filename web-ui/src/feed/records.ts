// What the HTTP API sends. docs/dashboard.md describes each field.

/** A wrapped model. */
export interface Model {
  number: number;
  name: string;
}

/** How one bucket is reduced. */
export interface Recipe {
  total: "mean" | "sum";
  wire: string | null;
  accumulate_f32: boolean;
  predivide: number;
  sparse: "all-gather" | "by-owner" | "dense" | null;
  custom: "mean" | "sum" | "raise" | null;
}

/** One bucket of a plan. */
export interface Bucket {
  parameters: string[];
  bytes: number;
  dtype: string;
  layout: "dense" | "sparse";
  recipe: Recipe;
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

/** A policy with its config. */
export interface PolicyChoice {
  name: string;
  sha256: string | null;
  config: unknown;
}

/** A policy's failure in the running job. */
export interface Fault {
  step: number;
  rank: number;
  policy: string;
  error: string;
}

/** An entry in a model's history of policies. */
export interface Swap {
  id: number;
  state: "pending" | "applied" | "failed";
  step: number | null;
  plan_version: number | null;
  bucketing: PolicyChoice | null;
  reduction: PolicyChoice | null;
  fault: Fault | null;
}

/** A line that a guest wrote. */
export interface LogLine {
  step: number;
  rank: number;
  policy: string;
  level: "debug" | "info" | "warn" | "error";
  text: string;
}
