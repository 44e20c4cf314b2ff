// The columns that the bucket table and a preview share.

import type { Bucket, BucketSummary, Plan } from "../api/schema";
import { formatBytes } from "../format";
import { Parameters } from "./Parameters";
import { recipeWords, rowWords } from "./recipeWords";
import { type Column, figures } from "./Table";

/** A bucket of a plan, with its costs if it has run. */
export type PlanRow = Bucket & { number: number; timed: BucketSummary | undefined };

export const planRows = (plan: Plan, timings: BucketSummary[] = []): PlanRow[] =>
  plan.buckets.map((bucket, number) => ({ ...bucket, number, timed: timings[number] }));

function recipeOf({ timed, ...bucket }: PlanRow): string {
  if (bucket.tail) return "no gradient yet";
  if (timed?.rows == null) return recipeWords(bucket);
  return `${rowWords(timed.rows, timed.strategy)}${bucket.recipe.total === "sum" ? ", sum" : ""}`;
}

export const PLAN_COLUMNS: Column<PlanRow>[] = [
  { title: "#", help: "The order of launch", value: (row) => row.number, cell: (row) => row.number, width: 48 },
  {
    title: "Parameters",
    value: (row) => row.parameters[0] ?? null,
    cell: (row) => <Parameters names={row.parameters} />,
  },
  figures("Size", (row) => row.bytes, formatBytes, { help: "The size of its gradients when dense", width: 82 }),
  {
    title: "Recipe",
    help: "How it is reduced. A sparse bucket shows the median of the rows touched, and its commonest strategy",
    value: recipeOf,
    cell: (row) => <span title={`${row.dtype}: ${recipeOf(row)}`}>{recipeOf(row)}</span>,
  },
];
