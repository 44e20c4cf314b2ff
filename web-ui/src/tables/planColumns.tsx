// The columns that a plan alone can fill, for the bucket table and for a preview.

import type { Bucket, Plan } from "../api/records";
import { formatBytes } from "../format";
import { Parameters } from "./Parameters";
import { recipeWords } from "./recipeWords";
import { type Column, figures } from "./Table";

export type PlanRow = Bucket & { number: number };

export const planRows = (plan: Plan): PlanRow[] => plan.buckets.map((bucket, number) => ({ ...bucket, number }));

const recipeOf = (row: PlanRow) => (row.tail ? "no gradient yet" : recipeWords(row));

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
    value: recipeOf,
    cell: (row) => <span title={`${row.dtype}: ${recipeOf(row)}`}>{recipeOf(row)}</span>,
    width: 124,
  },
];
