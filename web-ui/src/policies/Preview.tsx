import { useMemo } from "preact/hooks";

import type { Plan, Preview as Previewed } from "../api/schema";
import { countOf, formatBytes } from "../format";
import { sum } from "../numbers";
import { lossColumns } from "../tables/lossColumns";
import { PLAN_COLUMNS, type PlanRow, planRows } from "../tables/planColumns";
import { Table } from "../tables/Table";

/** The plan that the drafts would give. */
export function Preview({ plan, present }: { plan: Previewed; present: Plan | null }) {
  const { losses } = plan;
  const rows = useMemo(() => planRows(plan), [plan]);
  const columns = useMemo(() => {
    const byBucket = new Map(losses.map((loss) => [loss.bucket, loss]));
    return [...PLAN_COLUMNS, ...(losses.length > 0 ? lossColumns<PlanRow>((row) => byBucket.get(row.number)) : [])];
  }, [losses]);
  const saved = sum(losses.map((loss) => loss.bytes_saved));
  return (
    <section class="preview" aria-label="Preview">
      <h3>
        This would give {countOf(rows.length, "bucket")}
        {present !== null && (
          <span class="muted">
            {" "}
            · plan {present.version} has {present.buckets.length}
          </span>
        )}
      </h3>
      {plan.bucketing === "auto" && <p>auto begins with these buckets, and may change them as it measures the job.</p>}
      {plan.reduction === "adaptive" && <p>adaptive begins exact, and compresses once it has timed a few steps.</p>}
      {losses.length > 0 && (
        <p>
          A rank would send {formatBytes(Math.abs(saved))} {saved < 0 ? "more" : "less"} in a step than for exact sums.
          Errors are estimates for bell-shaped values.
          {losses.some(({ error }) => error === null) && " One that depends on the gradient is measured once it runs."}
        </p>
      )}
      <Table label="Previewed buckets" rows={rows} columns={columns} keyOf={(row) => row.number} />
    </section>
  );
}
