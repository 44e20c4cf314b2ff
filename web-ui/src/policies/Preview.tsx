import { useMemo } from "preact/hooks";

import type { Plan } from "../api/schema";
import { countOf } from "../format";
import { PLAN_COLUMNS, planRows } from "../tables/planColumns";
import { Table } from "../tables/Table";

/** The plan that the drafts would give. */
export function Preview({ plan, present }: { plan: Plan; present: Plan | null }) {
  const rows = useMemo(() => planRows(plan), [plan]);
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
      <Table label="Previewed buckets" rows={rows} columns={PLAN_COLUMNS} keyOf={(row) => row.number} />
    </section>
  );
}
