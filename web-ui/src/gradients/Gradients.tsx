import { useCallback, useMemo, useState } from "preact/hooks";

import { withQuery } from "../api/client";
import type { Norms } from "../api/schema";
import { HISTORY_LENGTH } from "../feed/snapshot";
import type { Get, Source } from "../feed/source";
import { useAnswer } from "../feed/useAnswer";
import type { Report, StepView } from "../feed/useStepView";
import { formatCount, formatNorm } from "../format";
import { curvesOf } from "./curves";
import { NormChart } from "./NormChart";

const REST_MS = 2000;

interface Props {
  source: Source;
  view: StepView;
  report: Report;
  /** The bucket that is shown in place of all. */
  bucket: number | null;
  onChoose: (bucket: number | null) => void;
  reachable: boolean;
}

/** The norm of each rank's own gradient over the recent steps, for all buckets together or for one. */
export function Gradients({ source, view, report, bucket, onChoose, reachable }: Props) {
  const { reportUntil: until, ticks, rank } = view;
  const ask = useCallback(
    async (get: Get) => ({
      bucket,
      steps: await get<Norms[]>(withQuery("norms", { last: HISTORY_LENGTH, until, bucket })),
    }),
    [until, bucket],
  );
  const { value, problem } = useAnswer(source, reachable ? ask : null, until ?? ticks.at(-1)?.step, REST_MS);
  const picked = rank ?? report.summary.findings.find(({ kind }) => kind === "odd-norm")?.rank ?? null;
  const steps = useMemo(() => value?.steps.map(({ step }) => step) ?? [], [value]);
  const curves = useMemo(() => curvesOf(value?.steps ?? [], picked), [value, picked]);
  const [pointed, point] = useState<number | null>(null);
  const position = Math.min(pointed ?? Infinity, steps.length - 1);
  const subject = value?.bucket == null ? "All buckets" : `Bucket ${value.bucket}`;

  return (
    <section id="gradients" class="card gradients" aria-label="Gradient norms">
      <header>
        <h2>Gradient norms</h2>
        <p>Each rank's own, before they are reduced.</p>
        <select
          aria-label="Bucket shown"
          value={bucket ?? "all"}
          disabled={!reachable}
          onChange={({ currentTarget }) => onChoose(currentTarget.value === "all" ? null : Number(currentTarget.value))}
        >
          <option value="all">All buckets</option>
          {report.summary.buckets.map((row) => (
            <option key={row.bucket} value={row.bucket}>
              Bucket {row.bucket}
            </option>
          ))}
        </select>
      </header>
      {reachable && problem !== null && <p class="problem">The norms cannot be fetched: {problem}.</p>}
      {steps.length > 0 && <NormChart steps={steps} curves={curves} onPoint={point} />}
      {value !== null && steps.length === 0 && <p class="empty">No finite norm is kept of these steps.</p>}
      <footer>
        <span>{steps.length > 0 && `${subject} in step ${formatCount(steps[position] ?? 0)}`}</span>
        {curves.map(({ label, colour, values }) => {
          const norm = values[position] ?? null;
          return (
            <span key={label} class="key curve" style={{ "--ink": `var(--${colour})` }}>
              {label}: {norm === null ? "–" : formatNorm(norm)}
            </span>
          );
        })}
      </footer>
    </section>
  );
}
