import { median, type StepSummary } from "../feed/summary";
import type { Snapshot } from "../feed/timeline";
import { countOf, formatBytes, formatCount, formatTime } from "../format";

/** The latest step's figures, each with its median over the history. */
export function Headline({ latest, snapshot }: { latest: StepSummary; snapshot: Snapshot }) {
  const ranks = snapshot.frame.step?.ranks.length;
  const measured = (field: keyof StepSummary, format: (value: number) => string) => ({
    value: format(latest[field]),
    note: `median ${format(median(snapshot.history.map((summary) => summary[field])))}`,
  });
  return (
    <div class="headline">
      <Figure label="Step" value={formatCount(latest.step)} note={ranks ? `on ${countOf(ranks, "rank")}` : ""} />
      <Figure label="Sent by a rank" {...measured("bytesSent", formatBytes)} />
      <Figure label="Backward time" {...measured("backwardUs", formatTime)} />
      <Figure label="Exposed time" {...measured("exposedUs", formatTime)} />
    </div>
  );
}

function Figure({ label, value, note }: { label: string; value: string; note: string }) {
  return (
    <section class="card figure" aria-label={label}>
      <h2>{label}</h2>
      <strong>{value}</strong>
      <p>{note}</p>
    </section>
  );
}
