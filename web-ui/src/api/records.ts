// What the HTTP API sends. docs/http-api.md describes each field.

/** A wrapped model. */
export interface Model {
  number: number;
  name: string;
  record: boolean;
  can_change: boolean;
  ended: boolean;
  first_step: number | null;
  last_step: number | null;
}

/** How the rows of a sparse bucket travel. */
export type Strategy = "all-gather" | "by-owner" | "dense";

/** How one bucket is reduced. */
export interface Recipe {
  total: "mean" | "sum";
  wire: string | null;
  accumulate_f32: boolean;
  predivide: number;
  sparse: Strategy | null;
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
  first_us: number;
  ready_us: number;
  start_us: number;
  met_us: number;
  end_us: number;
  bytes_sent: number;
  last_parameter: number | null;
  rows: number | null;
  strategy: Strategy | null;
}

/** One rank's part of a step. */
export interface RankTiming {
  rank: number;
  backward_us: number;
  exposed_us: number;
  overflowed: boolean;
  buckets: BucketTiming[];
}

/** One step on every rank. */
export interface Step {
  step: number;
  plan_version: number;
  ranks: RankTiming[];
}

/** A step in a few figures, which are means over the ranks. */
export interface Tick {
  step: number;
  plan_version: number;
  loss_scale: number | null;
  step_us: number | null;
  exposed_us: number;
  hidden_share: number | null;
  overflowed: boolean;
  skipped: boolean;
}

/** Percentiles over a summary's steps. */
export interface Spread {
  p10: number;
  p50: number;
  p90: number;
  p99: number;
}

/** One bucket over a summary's steps. */
export interface BucketSummary {
  bucket: number;
  transfer_us: Spread | null;
  wait_us: number;
  exposed_us: number;
  bytes_sent: number;
  bytes_per_second: number | null;
  last_parameter: string | null;
  rows: number | null;
  strategy: Strategy | null;
}

/** One rank over a summary's steps. */
export interface RankSummary {
  rank: number;
  backward_us: number;
  exposed_us: number;
  late_share: number;
  late_us: number;
}

/** Something that stands out, and what to try. */
export interface Finding {
  kind: string;
  text: string;
  advice: string;
  rank: number | null;
  bucket: number | null;
}

/** The recent steps of one plan. */
export interface Summary {
  plan_version: number;
  steps: number;
  step_us: Spread | null;
  backward_us: Spread | null;
  exposed_us: Spread | null;
  communication_us: Spread | null;
  hidden_share: Spread | null;
  buckets: BucketSummary[];
  ranks: RankSummary[];
  findings: Finding[];
}

/** Where one rank is now. */
export interface RankStatus {
  rank: number;
  state: "working" | "waiting" | "gave-up" | "left" | "dead";
  place: string;
  since_us: number;
}

/** Where the ranks are now. */
export interface Status {
  stalled: boolean;
  text: string;
  ranks: RankStatus[];
}

/** A policy that can be swapped in. */
export interface Policy {
  name: string;
  sha256: string;
  world: "bucketing" | "reduction" | "custom-reduction";
  builtin: boolean;
  config_schema: unknown;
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
