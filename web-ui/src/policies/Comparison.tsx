import { useCallback } from "preact/hooks";

import { withQuery } from "../api/client";
import type { Spread, Summary, Tick } from "../api/schema";
import type { AppliedSwap } from "../feed/policyHistory";
import type { Get, Source } from "../feed/source";
import { useAnswer } from "../feed/useAnswer";
import { countOf, formatBytes, formatCount, formatError, formatRange, formatShare, formatTime } from "../format";
import { greatest } from "../numbers";
import { Choices } from "./Choices";
import { Losses } from "./Losses";
import { verdictOn, verdictOnFault } from "./verdict";

const REST_MS = 2000;
const FIGURES = [
  { key: "step_us", title: "Step time", format: formatTime },
  { key: "exposed_us", title: "Exposed time", format: formatTime },
  { key: "communication_us", title: "Transferring", format: formatTime },
  { key: "hidden_share", title: "Hidden", format: formatShare },
  { key: "bytes_sent", title: "Sent by a rank", format: formatBytes },
  { key: "error", title: "Greatest error", format: formatError },
] as const;

interface Props {
  source: Source;
  before: AppliedSwap;
  after: AppliedSwap;
  /** The swap that ended `after`, if one did. */
  next: AppliedSwap | undefined;
  rebuilt: Set<string>;
  latest: Tick | undefined;
  reachable: boolean;
}

/** The summary of a swap, kept fresh until steps run under the `next`. */
function useSummary(source: Source, { id }: AppliedSwap, next: AppliedSwap | undefined, { latest, reachable }: Props) {
  const ask = useCallback((get: Get) => get<Summary>(withQuery("summary", { swap: id })), [id]);
  const news = latest !== undefined && latest.plan_version < (next?.plan_version ?? Infinity) ? latest.step : null;
  return useAnswer(source, reachable ? ask : null, news, REST_MS);
}

/** The last steps before a swap beside the last steps under it. */
export function Comparison(props: Props) {
  const { source, before, after, next, rebuilt, reachable } = props;
  const old = useSummary(source, before, after, props);
  const now = useSummary(source, after, next, props);
  const problem = old.problem ?? now.problem;
  const mayGrow = next === undefined && reachable && !source.isRecord;
  const verdict =
    after.fault === null
      ? old.value && now.value && verdictOn(old.value, now.value, mayGrow)
      : verdictOnFault(after.fault);
  const sides = [
    { name: "Before", swap: before, summary: old.value },
    { name: "After", swap: after, summary: now.value },
  ];
  const shown = FIGURES.filter(({ key }) => key !== "error" || sides.some(({ summary }) => summary?.error));
  return (
    <section class="card comparison" aria-label="Before and after">
      <header>
        <h2>{after.fault === null ? `Did swap #${after.id} help?` : `Swap #${after.id} followed a fault`}</h2>
        <p>at step {formatCount(after.step)}</p>
      </header>
      {verdict !== null && <p class={`verdict ${verdict.tone}`}>{verdict.text}</p>}
      {verdict === null && <p class="verdict unclear">{problem === null ? "Measuring…" : `No telling: ${problem}`}</p>}
      <table>
        <thead>
          <tr>
            <td />
            {sides.map(({ name, swap, summary }) => (
              <th key={name} scope="col">
                <span class={`key ${name.toLowerCase()}`}>{name}</span>
                <p>{summary !== null && countOf(summary.steps, "step")}</p>
                <Choices swap={swap} rebuilt={rebuilt} />
              </th>
            ))}
            <td />
          </tr>
        </thead>
        <tbody>
          {shown.map(({ key, title, format }) => {
            const spreads = sides.map(({ summary }) => summary?.[key] ?? null);
            return (
              <tr key={key}>
                <th scope="row">{title}</th>
                {spreads.map((spread, side) => (
                  <td key={side}>
                    <strong>{spread === null ? "–" : format(spread.p50)}</strong>
                    <p>{spread !== null && formatRange(format(spread.p10), format(spread.p90))}</p>
                  </td>
                ))}
                <td class="ranges">
                  <Ranges spreads={spreads} />
                </td>
              </tr>
            );
          })}
        </tbody>
      </table>
      {now.value !== null && <Losses buckets={now.value.buckets} />}
      <footer>Median, and 10th to 90th percentile. Bars that overlap much may differ by noise alone.</footer>
    </section>
  );
}

/** Spreads one above the other, on one scale from zero. */
function Ranges({ spreads }: { spreads: (Spread | null)[] }) {
  const most = greatest(spreads.map((spread) => spread?.p90 ?? 0)) || 1;
  const share = (value: number) => `${(100 * value) / most}%`;
  return (
    <>
      {spreads.map((spread, side) => (
        <div key={side} class={`range ${side === 0 ? "before" : "after"}`}>
          {spread !== null && (
            <>
              <span style={{ left: share(spread.p10), width: share(spread.p90 - spread.p10) }} />
              <span class="median" style={{ left: share(spread.p50) }} />
            </>
          )}
        </div>
      ))}
    </>
  );
}
