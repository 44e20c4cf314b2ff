import type { Plan, Step } from "../feed/records";
import { summariseBucket } from "../feed/summary";
import { countOf, formatBytes, formatTime } from "../format";
import { recipeWords } from "./recipeWords";

const NAMES_SHOWN = 4;

/** The plan's buckets, with what each cost in `step`. */
export function BucketTable({ plan, step }: { plan: Plan; step: Step | null }) {
  return (
    <section class="card buckets" aria-label="Buckets">
      <header>
        <h2>{countOf(plan.buckets.length, "bucket")}</h2>
        <p>
          plan {plan.version} · bucketing <code>{plan.bucketing}</code> · reduction <code>{plan.reduction}</code>
        </p>
      </header>
      <div class="scrolls-sideways">
        <table>
          <thead>
            <tr>
              <th class="number">#</th>
              <th class="parameters">Parameters</th>
              <th class="number">Size</th>
              <th>Type</th>
              <th>Layout</th>
              <th>Recipe</th>
              <th class="number">Sent</th>
              <th class="number">Reducing</th>
            </tr>
          </thead>
          <tbody>
            {plan.buckets.map((bucket, index) => {
              const summary = step && summariseBucket(step, index);
              return (
                <tr key={index}>
                  <td class="number">{bucket.tail ? "tail" : index}</td>
                  <td class="parameters">
                    <Parameters names={bucket.parameters} />
                    {bucket.tail && <p>No gradient so far</p>}
                  </td>
                  <td class="number">{formatBytes(bucket.bytes)}</td>
                  <td>{bucket.dtype}</td>
                  <td>
                    <span class={bucket.layout}>{bucket.layout}</span>
                  </td>
                  <td>{recipeWords(bucket)}</td>
                  <td class="number">{summary ? formatBytes(summary.bytesSent) : "–"}</td>
                  <td class="number">{summary ? formatTime(summary.reducingUs) : "–"}</td>
                </tr>
              );
            })}
          </tbody>
        </table>
      </div>
    </section>
  );
}

function Parameters({ names }: { names: string[] }) {
  const rest = names.slice(NAMES_SHOWN);
  return (
    <>
      <code>{names.slice(0, NAMES_SHOWN).join(", ")}</code>
      {rest.length > 0 && (
        <details>
          <summary>{rest.length} more</summary>
          <code>{rest.join(", ")}</code>
        </details>
      )}
    </>
  );
}
